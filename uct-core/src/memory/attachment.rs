//! An endpoint's access to a peer process on the same host, for protocols that copy by cross-memory attach.

use std::ptr::NonNull;

use crate::abi::RawAttachment;

/// The length of each of an [`Attachment`]'s two control blocks, in bytes.
pub const CONTROL_BLOCK_LEN: usize = 1024;

/// The peer process of an endpoint, and two control blocks that both processes map.
///
/// Each block has [`CONTROL_BLOCK_LEN`] bytes, is aligned to 64, and holds zeros when the endpoint connects. One side's
/// local block is the other side's remote block. The blocks stay mapped while this value lives, even after the endpoint
/// has closed. The provider and the core never access them: they are for the layer above to coordinate its copies.
#[derive(Debug)]
pub struct Attachment(pub(crate) RawAttachment);

// SAFETY: the pointers are to shared memory that `owner` keeps mapped, and are not tied to a thread.
unsafe impl Send for Attachment {}

impl Attachment {
    /// Returns the peer's process id, unless it has none in this PID namespace, or a setting forbids cross-memory attach.
    #[inline]
    pub fn peer_pid(&self) -> Option<i32> {
        (self.0.peer_pid > 0).then_some(self.0.peer_pid)
    }

    /// Returns this side's control block.
    #[inline]
    pub fn local_block(&self) -> NonNull<u8> {
        NonNull::new(self.0.local_block).expect("`Poster::attach` has checked the pointer")
    }

    /// Returns the peer's control block.
    #[inline]
    pub fn remote_block(&self) -> NonNull<u8> {
        NonNull::new(self.0.remote_block).expect("`Poster::attach` has checked the pointer")
    }
}
