//! Remote keys (rkeys): their wire format, and the validation of remote addresses against them.
//!
//! An *incarnation* is the random id of one opened memory domain. A packed key carries it, so that a key of another
//! peer, or of a process that has since restarted, is rejected.

use std::ptr::NonNull;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use ucs::ProcessBound;
use ucs::blob::Format;

use super::range::{reject_access, reject_alignment};
use super::{Access, Domain, KeepAlive, check_bounds};
use crate::abi::RawImport;
use crate::provider::Target;
use crate::{Endpoint, MemoryType, OpError, Route, Width};

/// The serialized form of a remote key: the core's header, and the provider's packed key.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PackedKey<'a> {
    /// The incarnation id of the domain that owns the region.
    pub incarnation: u64,
    /// The region's id in the owner's table of exposed regions.
    pub region_id: u64,
    pub len: u64,
    /// The region's start address modulo 8, for checking the alignment of atomics.
    pub misalignment: u8,
    pub memory: MemoryType,
    pub access: Access,
    /// The provider's packed key, or `None` if the region is accessible only through emulation.
    pub provider_key: Option<&'a [u8]>,
}

impl<'a> PackedKey<'a> {
    pub const FORMAT: Format = Format { name: "remote key", tag: *b"key", version: 1 };

    pub fn encode(&self) -> Vec<u8> {
        Self::FORMAT.encode(self)
    }

    pub fn decode(bytes: &'a [u8]) -> ucs::Result<Self> {
        Self::FORMAT.decode(bytes)
    }
}

/// Grants access to one region of a peer, through the endpoint that [unpacked](crate::Poster::unpack) the key. Clones
/// share the key.
#[derive(Clone)]
#[doc(alias = "rkey")]
pub struct RemoteKey(Arc<KeyState>);

/// An unpacked key, which the clones of a [`RemoteKey`] share.
struct KeyState {
    endpoint: Endpoint,
    region_id: u64,
    len: u64,
    misalignment: u8,
    memory: MemoryType,
    access: Access,
    import: ProcessBound<RawImport>,
    /// Keeps the provider's domain open until `import` has been dropped.
    _domain: Domain,
}

impl KeyState {
    /// Reads the region's length and rights again, so that the caller's success path need not keep them in registers.
    #[cold]
    #[inline(never)]
    fn reject(&self, offset: u64, len: u64, access: Access) -> OpError {
        reject_access("remote", (offset, len, access), (self.len, self.access))
    }
}

impl RemoteKey {
    pub(crate) fn new(
        endpoint: Endpoint,
        key: &PackedKey<'_>,
        import: RawImport,
        domain: Domain,
    ) -> Self {
        let PackedKey { region_id, len, memory, access, .. } = *key;
        // The CPU accesses mapped memory at its local address, so the alignment that the peer claims is irrelevant.
        let misalignment =
            if import.route == Route::Mapped { import.base as u8 } else { key.misalignment } % 8;
        let import = ProcessBound::new(import);
        Self(Arc::new(KeyState {
            endpoint,
            region_id,
            len,
            misalignment,
            memory,
            access,
            import,
            _domain: domain,
        }))
    }

    /// Returns the remote address at `offset` in the region. The operation that uses the address checks its bounds.
    #[inline]
    pub fn at(&self, offset: u64) -> Remote<'_> {
        Remote { key: self, offset }
    }

    /// Returns the endpoint on which operations with this key are posted.
    #[inline]
    pub fn endpoint(&self) -> Endpoint {
        self.0.endpoint
    }

    /// Returns the region's length in bytes.
    #[inline]
    pub fn len(&self) -> u64 {
        self.0.len
    }

    /// Returns whether the region's length is 0.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// Returns the region's memory type.
    #[inline]
    pub fn memory(&self) -> MemoryType {
        self.0.memory
    }

    /// Returns the access rights that the key grants.
    pub fn access(&self) -> Access {
        self.0.access
    }

    /// Returns the path by which puts and gets reach the region.
    #[inline]
    pub fn route(&self) -> Route {
        self.0.import.route
    }

    /// Returns the address at which the region is mapped into this process, for the caller's own loads, stores and GPU
    /// kernels, or `None` if it is not mapped. The address is valid while the key lives.
    #[doc(alias = "rkey_ptr")]
    pub fn direct(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.0.import.base as *mut u8).filter(|_| self.0.import.direct)
    }

    /// Returns whether the transport increments signals in the region natively. If it does not, signals in host memory
    /// are emulated.
    #[inline]
    pub fn has_native_signals(&self) -> bool {
        self.0.import.signals
    }

    pub(crate) fn keep_alive(&self) -> KeepAlive {
        self.0.clone()
    }

    /// Returns a value that all clones of this key share, and that no other live key has.
    #[inline]
    pub(crate) fn instance_id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl std::fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let KeyState { endpoint, len, memory, access, .. } = &*self.0;
        write!(
            f,
            "RemoteKey({len} bytes of {memory:?} memory, {access:?}, {:?} through {endpoint:?})",
            self.route()
        )
    }
}

/// A remote address: a [`RemoteKey`] and an offset in its region.
#[derive(Clone, Copy, Debug)]
pub struct Remote<'a> {
    pub(crate) key: &'a RemoteKey,
    offset: u64,
}

impl Remote<'_> {
    /// Checks that `len` bytes at this address are in bounds, and that the key grants `access`.
    #[inline]
    pub(crate) fn resolve(&self, len: u64, access: Access) -> Result<ResolvedRemote, OpError> {
        let (key, offset) = (&*self.key.0, self.offset);
        if check_bounds(offset, len, key.len).is_err() || !key.access.contains(access) {
            return Err(key.reject(offset, len, access));
        }
        let native =
            Target { address: key.import.base.wrapping_add(offset), key: key.import.handle };
        Ok(ResolvedRemote {
            route: key.import.route,
            memory: key.memory,
            native,
            emulated: Target { address: offset, key: key.region_id },
        })
    }

    /// Checks the bounds, the access right and the alignment of an atomic's target word at this address.
    #[inline]
    pub(crate) fn resolve_atomic(&self, width: Width) -> Result<ResolvedRemote, OpError> {
        let resolved = self.resolve(width as u64, Access::REMOTE_ATOMIC)?;
        if self.offset_in_word().is_multiple_of(width as u64) {
            Ok(resolved)
        } else {
            Err(reject_alignment("remote", self.offset, width as u64, self.offset_in_word()))
        }
    }

    /// Returns the byte offset of this address in the aligned 64-bit word that contains it.
    #[inline]
    pub(crate) fn offset_in_word(&self) -> u64 {
        self.offset.wrapping_add(self.key.0.misalignment.into()) % 8
    }

    /// Resolves the aligned 64-bit word that contains this address. Returns `None` if the word extends outside the region.
    pub(crate) fn resolve_enclosing_word(&self) -> Option<ResolvedRemote> {
        let offset = self.offset.checked_sub(self.offset_in_word())?;
        // A word outside the region rejects no call, so `resolve` must not record it as a rejection.
        check_bounds(offset, 8, self.key.len()).ok()?;
        self.key.at(offset).resolve(8, Access::empty()).ok()
    }
}

/// A validated remote address, in the form that each route needs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ResolvedRemote {
    pub route: Route,
    pub memory: MemoryType,
    /// The address and key for the provider. On the mapped route, the address is a local pointer.
    pub native: Target,
    /// The offset and the region id, for the emulation.
    pub emulated: Target,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::test_provider::Fixture;

    proptest! {
        #![proptest_config(crate::test_provider::get_proptest_config())]

        #[test]
        fn a_packed_key_round_trips_and_any_corruption_is_detected(
            (incarnation, region_id, len, misalignment) in any::<(u64, u64, u64, u8)>(),
            provider_key in any::<Option<Vec<u8>>>(),
            corrupted_index in any::<prop::sample::Index>(),
            flipped_bits in 1..=u8::MAX,
        ) {
            let (memory, access) = (MemoryType::Gpu, Access::REMOTE_WRITE);
            let provider_key = provider_key.as_deref();
            let key = PackedKey { incarnation, region_id, len, misalignment, memory, access, provider_key };
            let mut bytes = key.encode();
            prop_assert_eq!(PackedKey::decode(&bytes), Ok(key));

            let index = corrupted_index.index(bytes.len());
            prop_assert!(PackedKey::decode(&bytes[..index]).is_err());
            bytes[index] ^= flipped_bits;
            prop_assert!(PackedKey::decode(&bytes).is_err());
        }
    }

    #[test]
    fn resolving_checks_bounds_and_access_rights() {
        let (region, key) = Fixture::open("native").allocate(64, Access::REMOTE_READ);
        let resolved = key.at(56).resolve(8, Access::REMOTE_READ).unwrap();
        assert_eq!(resolved.native.address, region.as_ptr() as u64 + 56);
        assert_eq!(resolved.emulated.address, 56);

        let get_error = |offset, len, access| key.at(offset).resolve(len, access).err();
        assert_eq!(get_error(57, 8, Access::REMOTE_READ), Some(OpError::OutOfBounds));
        assert_eq!(get_error(u64::MAX, 2, Access::REMOTE_READ), Some(OpError::OutOfBounds));
        assert_eq!(get_error(0, 8, Access::REMOTE_WRITE), Some(OpError::AccessDenied));
    }

    #[test]
    fn alignment_is_checked_on_the_remote_address_and_not_on_the_offset() {
        let (mut fixture, mut words) = (Fixture::open("native"), [0_u64; 4]);
        let address = words.as_mut_ptr().cast::<u8>().wrapping_add(4);
        // SAFETY: `words` outlives the region, and the test posts no operation.
        let region = unsafe { fixture.interface.domain().register(address, 24, Access::all()) };
        let key = fixture.unpack(&region.unwrap());

        assert_eq!(key.at(0).resolve_atomic(Width::U64).err(), Some(OpError::Misaligned));
        assert!(key.at(0).resolve_atomic(Width::U32).is_ok());
        assert!(key.at(4).resolve_atomic(Width::U64).is_ok());

        let get_word_offset =
            |offset| key.at(offset).resolve_enclosing_word().map(|word| word.emulated.address);
        assert_eq!([0, 4, 8, 20].map(get_word_offset), [None, Some(4), Some(4), None]);
    }
}
