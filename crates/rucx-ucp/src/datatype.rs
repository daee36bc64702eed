//! From a buffer, a count and a datatype to the engine's [`Buffer`].

use std::ffi::c_void;
use std::ptr::NonNull;
use std::{ptr, slice};

use rucx_core::{Buffer, Error, ErrorKind, Pack, Result, Unpack};

use crate::abi::*;
use crate::boundary::{Fields, Out, apply, export, invalid, required};
use crate::fast_path::FastPath;
use crate::gpu::{self, may_be_host};
use crate::operation::Options;
use crate::worker::{Core, with_state};
use crate::{reserve, status};

/// A generous bound on what the engine keeps for each piece of an I/O vector.
const PIECE_BYTES: usize = 32;
/// See [`Unpack::granule`].
const LARGEST_GRANULE: usize = 16 << 20;

/// `ucp_dt_make_contig(1)`.
pub const BYTES: ucp_datatype_t = contiguous(1);

pub const fn contiguous(element_size: usize) -> ucp_datatype_t {
    (element_size as u64) << UCP_DATATYPE_SHIFT
}

/// The size of a contiguous datatype's elements.
pub fn element_size(datatype: ucp_datatype_t) -> Option<usize> {
    (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG)
        .then_some((datatype >> UCP_DATATYPE_SHIFT) as usize)
}

/// Whether that could be a range of memory.
pub fn is_valid_range(start: *const c_void, length: usize) -> bool {
    length <= isize::MAX as usize && (!start.is_null() || length == 0)
}

/// The `buffer` and `count` arguments of an operation. The caller vouches for them until it ends.
#[derive(Clone, Copy)]
pub struct Data {
    start: *mut c_void,
    count: usize,
    is_incoming: bool,
}

impl Data {
    pub fn outgoing(start: *const c_void, count: usize) -> Self {
        Self { start: start.cast_mut(), count, is_incoming: false }
    }

    pub fn incoming(start: *mut c_void, count: usize) -> Self {
        Self { start, count, is_incoming: true }
    }

    pub fn start(self) -> *const c_void {
        self.start
    }

    /// The number of bytes, if they are contiguous and the caller has not declared them GPU memory.
    #[inline(always)]
    fn length(self, options: Options) -> Option<usize> {
        if !options.has(FastPath::LAYOUT_OPTIONS) {
            return Some(self.count);
        }
        if !may_be_host(options.memory_type()) {
            return None;
        }
        element_size(options.datatype())?.checked_mul(self.count)
    }

    /// The buffer, if it is one valid range of that kind.
    #[inline(always)]
    pub fn plain(self, options: Options) -> Option<Buffer> {
        let length = self.length(options)?;
        // SAFETY: the caller vouches for the memory.
        is_valid_range(self.start, length).then(|| unsafe { Buffer::flat(self.start.cast(), length) })
    }

    /// The bytes of such a buffer, if `path` takes it and the operation may complete immediately.
    #[inline(always)]
    pub fn bytes<'a>(self, options: Options, path: FastPath) -> Option<&'a [u8]> {
        // SAFETY: the caller vouches for the memory.
        Some(unsafe { self.slice(options, path)?.as_ref() })
    }

    /// Likewise, to receive into.
    #[inline(always)]
    pub fn bytes_mut<'a>(self, options: Options, path: FastPath) -> Option<&'a mut [u8]> {
        // SAFETY: likewise.
        Some(unsafe { self.slice(options, path)?.as_mut() })
    }

    #[inline(always)]
    fn slice(self, options: Options, path: FastPath) -> Option<NonNull<[u8]>> {
        let options = options.without(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)?;
        let (options, most) = match path {
            FastPath::Short => (options.of_plain_bytes()?, FastPath::SHORT_BYTES),
            FastPath::Contiguous => (options, isize::MAX as usize),
        };
        let length = self.length(options).filter(|&length| length <= most)?;
        let takes_null = path == FastPath::Contiguous && length == 0;
        let start = NonNull::new(self.start.cast()).or(takes_null.then_some(NonNull::dangling()))?;
        Some(NonNull::slice_from_raw_parts(start, length))
    }

    /// The buffer, whatever its layout.
    pub fn buffer(self, core: &Core, options: Options) -> Result<Buffer> {
        if let Some(buffer) = self.plain(options)
            && with_state(core, |state| state.is_host(self.start, options))
        {
            return Ok(buffer);
        }
        gpu::declared_kind(options.memory_type())?;
        let datatype = options.datatype();
        match datatype & UCP_DATATYPE_CLASS_MASK {
            UCP_DATATYPE_CONTIG => {
                let length = element_size(datatype).and_then(|size| size.checked_mul(self.count));
                let Some(length) = length.filter(|&length| is_valid_range(self.start, length)) else {
                    let Self { count, start, .. } = self;
                    return Err(invalid(format!("there cannot be {count} elements of data at {start:p}")));
                };
                gather(core, options, &[ucp_dt_iov_t { buffer: self.start, length }])
            }
            UCP_DATATYPE_IOV => gather(core, options, self.pieces()?),
            UCP_DATATYPE_GENERIC if self.is_incoming => {
                let packer = Packer::start(datatype, self)?;
                // The engine gathers a whole element before it has that unpacked.
                reserve::check_room(packer.granule().min(LARGEST_GRANULE), "an element to unpack")?;
                Ok(Buffer::unpacked_as_packed(packer))
            }
            UCP_DATATYPE_GENERIC => Ok(Buffer::packed(Packer::start(datatype, self)?)),
            _ => Err(unsuitable(datatype)),
        }
    }

    fn pieces(&self) -> Result<&[ucp_dt_iov_t]> {
        let pieces = array(self.start.cast::<ucp_dt_iov_t>(), self.count, "the I/O vector")?;
        if let Some(index) = pieces.iter().position(|piece| piece.buffer.is_null() && piece.length > 0) {
            return Err(invalid(format!("piece {index} of the I/O vector is null")));
        }
        let total: u128 = pieces.iter().map(|piece| piece.length as u128).sum();
        if total > isize::MAX as u128 {
            return Err(invalid(format!("an I/O vector cannot have {total} bytes")));
        }
        Ok(pieces)
    }
}

/// Valid pieces as one buffer. As in UCX, the first that has bytes says whether they are a GPU's.
fn gather(core: &Core, options: Options, pieces: &[ucp_dt_iov_t]) -> Result<Buffer> {
    let locate = |piece: &ucp_dt_iov_t| {
        with_state(core, |state| {
            gpu::locate_buffer(state.engine.context(), &mut state.gpus, options, piece.buffer, piece.length)
        })
    };
    reserve::check_room(pieces.len().saturating_mul(PIECE_BYTES), "an I/O vector")?;
    let mut filled = pieces.iter().filter(|piece| piece.length > 0);
    // SAFETY: the caller vouches for every piece.
    unsafe {
        Ok(match (filled.next().map(locate).transpose()?.flatten(), pieces) {
            (None, [piece]) => Buffer::flat(piece.buffer.cast(), piece.length),
            (None, _) => {
                Buffer::pieces(pieces.iter().map(|piece| (piece.buffer.cast_const().cast(), piece.length)))
            }
            (Some(first), _) => {
                let mixed = || invalid("an I/O vector cannot mix GPU and host memory");
                let rest = filled.map(|piece| locate(piece)?.ok_or_else(mixed));
                Buffer::on_gpu([Ok(first)].into_iter().chain(rest).collect::<Result<Vec<_>>>()?)
            }
        })
    }
}

/// An array that the caller has passed to the current call.
pub fn array<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if !is_valid_range(start.cast(), count.saturating_mul(size_of::<T>())) {
        return Err(invalid(format!("{name} cannot have {count} elements at {start:p}")));
    }
    // SAFETY: the caller vouches for it.
    Ok(if count == 0 { &[] } else { unsafe { slice::from_raw_parts(start, count) } })
}

fn unsuitable(datatype: ucp_datatype_t) -> Error {
    invalid(format!("the datatype {datatype:#x} is not contiguous, an I/O vector or generic"))
}

/// What a generic datatype points at. Its alignment leaves room for the class.
#[derive(Clone, Copy)]
#[repr(align(8))]
struct Generic {
    functions: ucp_generic_dt_ops_t,
    context: *mut c_void,
}

impl Generic {
    fn of(datatype: ucp_datatype_t) -> *mut Self {
        ptr::with_exposed_provenance_mut((datatype & !UCP_DATATYPE_CLASS_MASK) as usize)
    }
}

/// One run of the caller's packing or unpacking. It has its own copy of the functions, so the datatype may go.
struct Packer {
    functions: ucp_generic_dt_ops_t,
    state: *mut c_void,
    length: usize,
    count: usize,
}

// SAFETY: the interface lets any thread that uses the worker run these functions.
unsafe impl Send for Packer {}

impl Packer {
    fn start(datatype: ucp_datatype_t, data: Data) -> Result<Self> {
        // SAFETY: the caller vouches for the datatype, and wrote its functions for this buffer.
        unsafe {
            let Generic { functions, context } = *required(Generic::of(datatype).as_ref(), "datatype")?;
            let packed_size = required(functions.packed_size, "packed_size")?;
            let state = if data.is_incoming {
                required(functions.unpack, "unpack")?;
                required(functions.start_unpack, "start_unpack")?(context, data.start, data.count)
            } else {
                required(functions.pack, "pack")?;
                required(functions.start_pack, "start_pack")?(context, data.start, data.count)
            };
            Ok(Self { functions, state, length: packed_size(state), count: data.count })
        }
    }
}

impl Pack for Packer {
    fn packed_length(&self) -> usize {
        self.length
    }

    fn pack(&mut self, offset: usize, dest: &mut [u8]) -> usize {
        // SAFETY: the state is this function's, and `dest` is as long as it is told.
        self.functions
            .pack
            .map_or(0, |pack| unsafe { pack(self.state, offset, dest.as_mut_ptr().cast(), dest.len()) })
    }
}

impl Unpack for Packer {
    fn capacity(&self) -> usize {
        self.length
    }

    /// MPICH cannot unpack a part of a number, and only between its items, and where its own `pack` stopped, is it
    /// certain that none is cut.
    fn granule(&self) -> usize {
        self.length.checked_div(self.count).unwrap_or(1)
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let unpack = required(self.functions.unpack, "unpack")?;
        // SAFETY: as in `pack`.
        match unsafe { unpack(self.state, offset, bytes.as_ptr().cast(), bytes.len()) } {
            UCS_OK.. => Ok(()),
            failure => {
                let text =
                    format!("the datatype's `unpack` failed at offset {offset}: {:?}", status::text(failure));
                Err(status::with(Error::new(ErrorKind::Rejected, text), failure))
            }
        }
    }
}

impl Drop for Packer {
    fn drop(&mut self) {
        if let Some(finish) = self.functions.finish {
            // SAFETY: the state is this function's, and is not used again.
            unsafe { finish(self.state) }
        }
    }
}

#[apply(export)]
fn ucp_dt_create_generic(
    ops: &ucp_generic_dt_ops_t,
    context: *mut c_void,
    datatype: Out<ucp_datatype_t>,
) -> Result<ucs_status_t> {
    reserve::check_creation("a datatype")?;
    let generic = Box::into_raw(Box::new(Generic { functions: *ops, context }));
    datatype.write(generic.expose_provenance() as u64 | UCP_DATATYPE_GENERIC);
    Ok(UCS_OK)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_destroy(datatype: ucp_datatype_t) {
    if datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC && !Generic::of(datatype).is_null() {
        // SAFETY: `ucp_dt_create_generic` boxed it, and the caller gives it up.
        drop(unsafe { Box::from_raw(Generic::of(datatype)) });
    }
}

#[apply(export)]
fn ucp_dt_query(datatype: ucp_datatype_t, attr: Fields<ucp_datatype_attr_t>) -> Result<ucs_status_t> {
    let count = attr.count().get().unwrap_or(1);
    let data = || attr.buffer().required();
    let size = || match (element_size(datatype), datatype & UCP_DATATYPE_CLASS_MASK) {
        (Some(size), _) => size.checked_mul(count).ok_or_else(|| invalid("the packed size overflows")),
        (_, UCP_DATATYPE_IOV) => {
            Ok(Data::outgoing(data()?, count).pieces()?.iter().map(|piece| piece.length).sum())
        }
        (_, UCP_DATATYPE_GENERIC) => Ok(Packer::start(datatype, Data::outgoing(data()?, count))?.length),
        _ => Err(unsuitable(datatype)),
    };
    if attr.packed_size().is_present() {
        attr.packed_size().set(size()?);
    }
    Ok(UCS_OK)
}
