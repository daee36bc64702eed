//! Mapping a same-host peer's region. Its owner passes the file, so the service thread does the waiting.
//!
//! A silent owner is only stopped, since a dead one's socket refuses. The wait therefore has no limit, and ends
//! when the last key that wants the mapping is dropped.

use std::os::fd::AsFd;
use std::sync::{Arc, Weak};

use foldhash::HashMap;

use super::peers::entry;
use crate::Result;
use crate::connect::handshake::{Answer, Handshake, Hello, Purpose, Verdict};
use crate::connect::{ContextRuntime, ContextShared};
use crate::memory::{Attachment, Extent, RemoteKey, View};

/// By the owner's context and the region's extent.
pub(super) type Attachments = HashMap<(u64, [u64; 4]), Weak<Attachment>>;

impl ContextRuntime {
    /// Starts to map a key's memory, or takes the mapping if that has come. It never waits for the owner.
    #[inline]
    pub fn attach(&self, key: &RemoteKey) {
        if key.view.get().is_some() || self.service.is_inherited() {
            return;
        }
        let ContextShared { config, regions, .. } = &*self.shared;
        if !key.mappable || !config.transports.shm {
            key.view.get_or_init(|| None);
        } else if key.context == regions.context {
            key.view.get_or_init(|| {
                let (region, status) = (regions.find(key.extent.id)?, regions.status_page().ok()?);
                View::map(region.file.as_ref()?, &status.file, key.extent)
            });
        } else {
            key.attachment.get_or_init(|| self.start_attachment(key.context, key.extent));
            // This moves a finished attachment's view into the key.
            key.is_resolving();
        }
    }

    /// Starts to map a region, unless another key to it has done so and has not failed.
    fn start_attachment(&self, owner: u64, extent: Extent) -> Arc<Attachment> {
        let mut attachments = self.shm.attachments.lock();
        let known = entry(&mut attachments, (owner, extent.words()));
        if let Some(known) = known.upgrade().filter(|known| !matches!(known.result(), Some(None))) {
            return known;
        }
        let context = self.shared.clone();
        let attachment = Attachment::start(|result| {
            self.service.spawn(async move {
                // The whole result must move into the task, and not only the field that is assigned.
                let (mut result, _turn) = (result, context.peers.turn(owner).await);
                result.view = fetch_region(&context, owner, extent).await.ok().flatten();
            })
        });
        *known = Arc::downgrade(&attachment);
        attachment
    }
}

/// Asks a context for the file behind one of its regions and for its status page, and maps them.
async fn fetch_region(context: &ContextShared, owner: u64, extent: Extent) -> Result<Option<View>> {
    let mut handshake = Handshake::greet(context, super::connect(context, owner).await?, true).await?;
    handshake.set_secret(&extent.id.to_le_bytes());
    handshake.send(Hello { purpose: Purpose::Region, target: extent.id.into(), ..Hello::default() }, &[])?;
    handshake.receive_answer().await?;
    Ok(View::map(handshake.channel.take_file()?, handshake.channel.take_file()?, extent))
}

/// The owner's side. A region's id is its secret, which a Unix socket does not disclose.
pub(crate) async fn serve_region(context: &ContextShared, mut handshake: Handshake, id: u64) -> Result<()> {
    let region = context.regions.find(id);
    let Some(file) = region.as_ref().and_then(|region| region.file.as_ref()) else {
        return handshake.refuse(Verdict::Unknown, "it wants no region of ours");
    };
    handshake.set_secret(&id.to_le_bytes());
    let files = [context.regions.status_page()?.file.as_fd(), file.as_fd()];
    handshake.send_files(Answer::from(Verdict::Chosen), &[], &files).await
}
