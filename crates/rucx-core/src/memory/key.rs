//! The key to a region, and its stored form.

use std::cmp::Ordering;
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use super::attachment::Attachment;
use super::{Access, Extent, View};
use crate::codec::{Fields, Wrapping, push_section};
use crate::{ErrorKind, Result};

const WRAPPING: Wrapping = Wrapping { magic: *b"rucK", what: "remote key", error: ErrorKind::InvalidKey };
const MAPPABLE: u8 = 1;
/// The kind of the section that a key to a GPU's memory has.
const ON_GPU: u8 = 2;
/// The kind of the section that network devices need. Only their transport reads its bytes.
const PORTS: u8 = 1;

/// What a key says of a GPU's memory.
#[derive(Clone, Copy)]
pub(crate) struct OnGpu {
    /// The owner lets its host's processes [ask for it](super::device::ipc).
    pub is_shared: bool,
}

/// The right to reach one region of a peer's memory, for as long as the peer keeps it open.
///
/// It works on any endpoint to a worker of the context that made it. Treat it as a secret.
pub struct RemoteKey {
    /// The id of the context that owns the region.
    pub(crate) context: u64,
    pub(crate) extent: Extent,
    /// Where the owner keeps its own record of the extent.
    pub(crate) record: u64,
    /// Whether the owner can hand the memory to a same-host peer.
    pub(crate) mappable: bool,
    /// Present if the memory is a GPU's.
    pub(crate) gpu: Option<OnGpu>,
    pub(crate) ports: Option<Arc<[u8]>>,
    /// Set once mapping the memory has been tried.
    pub(crate) view: OnceLock<Option<View>>,
    /// Set at first use, if the memory is a same-host peer's.
    pub(crate) attachment: OnceLock<Arc<Attachment>>,
    /// The owner's epoch when the record was last seen to match.
    pub(crate) checked_epoch: AtomicU64,
}

impl RemoteKey {
    pub(crate) fn new(context: u64, extent: Extent, record: u64, mappable: bool) -> Self {
        Self {
            context,
            extent,
            record,
            mappable,
            gpu: None,
            ports: None,
            view: OnceLock::new(),
            attachment: OnceLock::new(),
            checked_epoch: AtomicU64::new(0),
        }
    }

    /// Reads what [`RemoteKey::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::decode(WRAPPING.unwrap(bytes)?.1).ok_or_else(|| WRAPPING.damaged())
    }

    fn decode(mut fields: Fields<'_>) -> Option<Self> {
        let (context, id, address, length, record) =
            (fields.u64()?, fields.u64()?, fields.u64()?, fields.size()?, fields.u64()?);
        let access = *Access::ALL.get(usize::from(fields.u8()?))?;
        let mappable = fields.u8()? & MAPPABLE != 0;
        address.checked_add(length as u64)?;
        let mut key = Self::new(context, Extent { id, address, length, access }, record, mappable);
        while !fields.0.is_empty() {
            match fields.section()? {
                (ON_GPU, mut section) => key.gpu = Some(OnGpu { is_shared: section.u8()? != 0 }),
                (PORTS, section) => key.ports = Some(section.0.into()),
                _ => return None,
            }
        }
        (context != 0 && id != 0).then_some(key)
    }

    /// The key in a form that can be sent to a peer.
    pub fn to_bytes(&self) -> Vec<u8> {
        let Extent { id, address, length, access } = self.extent;
        let mut contents =
            [self.context, id, address, length as u64, self.record].map(u64::to_le_bytes).concat();
        contents.extend([access as u8, if self.mappable { MAPPABLE } else { 0 }]);
        if let Some(ports) = &self.ports {
            push_section(&mut contents, PORTS, ports);
        }
        if let Some(gpu) = self.gpu {
            push_section(&mut contents, ON_GPU, &[gpu.is_shared.into()]);
        }
        WRAPPING.wrap(&contents)
    }

    /// The length of a packed key, from its first bytes.
    #[doc(hidden)]
    pub fn packed_length(byte_at: impl FnMut(usize) -> u8) -> Result<usize> {
        WRAPPING.length(byte_at)
    }

    /// Where the region starts in its owner's process.
    pub fn address(&self) -> u64 {
        self.extent.address
    }

    /// The region's size in bytes.
    pub fn len(&self) -> usize {
        self.extent.length
    }

    /// Whether the region has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What the key allows.
    pub fn access(&self) -> Access {
        self.extent.access
    }

    /// Whether the mapping that was asked for is still on its way. Once this is false,
    /// [`RemoteKey::view`] has it, if there is one.
    ///
    /// It stays true while the owner is stopped, so only an access that has no other direct way should wait for it.
    pub(crate) fn is_resolving(&self) -> bool {
        let (None, Some(attachment)) = (self.view.get(), self.attachment.get()) else { return false };
        let Some(view) = attachment.result() else { return true };
        self.view.get_or_init(|| view);
        false
    }

    #[inline(always)]
    pub(crate) fn view(&self) -> Option<&View> {
        self.view.get()?.as_ref()
    }

    #[inline]
    pub(crate) fn is_resolved(&self) -> bool {
        !self.mappable || self.view.get().is_some()
    }
}

impl Clone for RemoteKey {
    fn clone(&self) -> Self {
        Self {
            view: self.view.clone(),
            attachment: self.attachment.clone(),
            gpu: self.gpu,
            ports: self.ports.clone(),
            ..Self::new(self.context, self.extent, self.record, self.mappable)
        }
    }
}

impl Ord for RemoteKey {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.context, self.extent).cmp(&(other.context, other.extent))
    }
}

impl PartialOrd for RemoteKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for RemoteKey {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for RemoteKey {}

impl fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemoteKey({} bytes at {:#x}, {:?})", self.len(), self.address(), self.access())
    }
}
