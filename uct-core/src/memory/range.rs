//! Overflow-safe bounds checks on byte ranges, and the errors for an invalid range, access right, alignment
//! or memory type.

use std::ops::{Bound, RangeBounds};

use crate::{Access, OpError};

/// Checks that `len` bytes at `offset` lie within a region of `region_len` bytes.
#[inline]
pub(crate) fn check_bounds(offset: u64, len: u64, region_len: u64) -> Result<(), OpError> {
    if offset <= region_len && len <= region_len - offset {
        Ok(())
    } else {
        Err(OpError::OutOfBounds)
    }
}

/// Returns the error for an access that is out of bounds, or else lacks `required_access`. `side` is "local" or "remote".
#[cold]
pub(super) fn reject_access(
    side: &str,
    (offset, len, required_access): (u64, u64, Access),
    (region_len, access): (u64, Access),
) -> OpError {
    match check_bounds(offset, len, region_len) {
        Err(error) => error.record_arguments(format_args!(
            "{side} memory: offset={offset}, length={len}, region_length={region_len}"
        )),
        Ok(()) => OpError::AccessDenied.record_arguments(format_args!(
            "{side} memory: access={access}, required_access={required_access}"
        )),
    }
}

/// Returns the error for the word of `width` bytes at `offset` of a region, whose `address` is not a multiple of
/// `width`.
#[cold]
#[inline(never)]
pub(super) fn reject_alignment(side: &str, offset: u64, width: u64, address: u64) -> OpError {
    OpError::Misaligned.record_arguments(format_args!(
        "{side} memory: offset={offset}, width={width}, address_modulo_8={}",
        address % 8
    ))
}

/// Returns the error for local GPU memory that the CPU would have to access.
#[cold]
pub(super) fn reject_gpu_memory() -> OpError {
    OpError::Unsupported.record_arguments(format_args!("local memory: type=Gpu, expected Host"))
}

/// Converts `range` to an offset and a length. An unbounded end is `region_len`. A reversed range gets a length that
/// fails every bounds check.
#[inline]
pub(super) fn resolve_range(range: impl RangeBounds<usize>, region_len: usize) -> (usize, usize) {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => region_len,
    };
    (start, end.checked_sub(start).unwrap_or(usize::MAX))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Generates values near 0 and near `u64::MAX`, where off-by-one errors and overflows occur.
    fn generate_boundary_value() -> impl Strategy<Value = u64> {
        prop_oneof![0..8_u64, u64::MAX - 8..=u64::MAX]
    }

    fn generate_bound() -> impl Strategy<Value = Bound<usize>> {
        let index = || generate_boundary_value().prop_map(|value| value as usize);
        prop_oneof![
            index().prop_map(Bound::Included),
            index().prop_map(Bound::Excluded),
            Just(Bound::Unbounded)
        ]
    }

    proptest! {
        #![proptest_config(crate::test_provider::get_proptest_config())]

        #[test]
        fn the_bounds_check_agrees_with_128_bit_arithmetic(
            offset in generate_boundary_value(),
            len in generate_boundary_value(),
            region_len in generate_boundary_value(),
        ) {
            let is_inside = u128::from(offset) + u128::from(len) <= u128::from(region_len);
            prop_assert_eq!(check_bounds(offset, len, region_len).is_ok(), is_inside);
        }

        #[test]
        fn a_range_is_accepted_exactly_if_it_can_index_a_slice(range in (generate_bound(), generate_bound())) {
            let region = [0, 1, 2, 3, 4];
            let (offset, len) = resolve_range(range, region.len());
            let checked = check_bounds(offset as u64, len as u64, region.len() as u64).ok();
            prop_assert_eq!(checked.map(|()| &region[offset..][..len]), region.get(range));
        }
    }
}
