//! The memory layout of one message of an exchange, as a list of strided row sets.
//!
//! An *exchange* is a persistent set of sends and receives, such as a halo exchange.

use uct_core::OpError;
use uct_core::provider::RmaDescriptor;

use crate::{Failure, Region, Slice};

/// The maximum number of row sets in one part.
const MAX_ROW_SETS: usize = 1 << 24;

/// The bytes of a region that form one message, in packing order. The sender's and the receiver's parts can have
/// different layouts, but must have the same total length.
///
/// A [`Slice`] converts to a part. The bounds are checked when the part is added to an exchange.
#[derive(Clone, Debug)]
pub struct Part {
    pub(super) region: Region,
    pub(super) row_sets: Result<Vec<RowSet>, Failure>,
}

/// `count` rows of `len` bytes, `stride` bytes apart, from the offset `start`. `count` and `len` are at least 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RowSet {
    start: usize,
    len: usize,
    count: u32,
    stride: usize,
}

impl Part {
    /// Repeats `row` along each of `dimensions`, which are pairs of a count and a stride in bytes, innermost first. A
    /// constant-*x* face of a 3-D array is its first element with `[(ny, y_stride), (nz, z_stride)]`.
    pub fn strided(row: Slice<'_>, dimensions: &[(usize, usize)]) -> Self {
        let row_sets =
            build_strided(row.start, row.len, dimensions, row.region.len()).map_err(Failure::from);
        Self { region: row.region.clone(), row_sets }
    }

    /// Selects the elements with these `indices`, from `region` viewed as an array of `len`-byte elements.
    pub fn indexed(region: &Region, len: usize, indices: impl IntoIterator<Item = usize>) -> Self {
        Self {
            region: region.clone(),
            row_sets: build_indexed(len, indices, region.len()).map_err(Failure::from),
        }
    }
}

impl From<Slice<'_>> for Part {
    fn from(slice: Slice<'_>) -> Self {
        Self::strided(slice, &[])
    }
}

impl RowSet {
    pub fn total_len(&self) -> usize {
        self.len * self.count as usize
    }

    /// Returns the copy that packs the rows, in a region at `base`, into contiguous memory at `packed`.
    pub fn to_pack_descriptor(self, base: usize, packed: usize) -> RmaDescriptor {
        let [local, remote, len, stride] =
            [base + self.start, packed, self.len, self.stride].map(|value| value as u64);
        RmaDescriptor {
            local,
            remote,
            len,
            count: self.count,
            local_stride: stride,
            remote_stride: len,
            ..RmaDescriptor::default()
        }
    }

    /// Merges `next` into this set if it continues the pattern. Returns whether it did.
    fn try_merge(&mut self, next: Self) -> bool {
        let gap = next.start.checked_sub(self.start + (self.count as usize - 1) * self.stride);
        let Some((gap, count)) = gap.zip(self.count.checked_add(next.count)) else { return false };
        if count == 2 && gap == self.len {
            self.len += next.len;
        } else if next.len == self.len
            && [*self, next].iter().all(|rows| rows.count == 1 || rows.stride == gap)
        {
            (self.count, self.stride) = (count, gap);
        } else {
            return false;
        }
        true
    }
}

/// Appends `rows` to `row_sets`, merged into the last set if possible.
fn append_rows(row_sets: &mut Vec<RowSet>, rows: RowSet) -> Result<(), OpError> {
    if !row_sets.last_mut().is_some_and(|last| last.try_merge(rows)) {
        row_sets.push(rows);
    }
    if row_sets.len() > MAX_ROW_SETS {
        Err(OpError::TooLarge
            .record_arguments(format_args!("row_set_count exceeds {MAX_ROW_SETS}")))
    } else {
        Ok(())
    }
}

fn build_indexed(
    len: usize,
    indices: impl IntoIterator<Item = usize>,
    region_len: usize,
) -> Result<Vec<RowSet>, OpError> {
    let mut row_sets = Vec::new();
    for index in indices.into_iter().take_while(|_| len > 0) {
        if index >= region_len / len {
            return Err(OpError::OutOfBounds.record_arguments(format_args!(
                "index={index}, row_length={len}, region_length={region_len}"
            )));
        }
        append_rows(&mut row_sets, RowSet { start: index * len, len, count: 1, stride: 0 })?;
    }
    Ok(row_sets)
}

fn build_strided(
    start: usize,
    mut len: usize,
    mut dimensions: &[(usize, usize)],
    region_len: usize,
) -> Result<Vec<RowSet>, OpError> {
    if len == 0 || dimensions.iter().any(|&(count, _)| count == 0) {
        return Ok(Vec::new());
    }
    let extend_end = |end: usize, &(count, stride): &(usize, usize)| {
        end.checked_add((count - 1).checked_mul(stride)?)
    };
    let end = start.checked_add(len).and_then(|end| dimensions.iter().try_fold(end, extend_end));
    end.filter(|&end| end <= region_len).ok_or_else(|| OpError::OutOfBounds.record_arguments(format_args!("offset={start}, row_length={len}, dimensions={dimensions:?}, region_length={region_len}")))?;
    // Dimensions that are contiguous merge into the row.
    while let [(count, stride), outer @ ..] = dimensions
        && (*stride == len || *count == 1)
    {
        (len, dimensions) = (len * count, outer);
    }
    let (&(count, stride), outer) = dimensions.split_first().unwrap_or((&(1, 0), &[]));
    let count = u32::try_from(count)
        .map_err(|_| OpError::TooLarge.record_arguments(format_args!("count={count}")))?;
    let plane_count =
        outer.iter().try_fold(1_usize, |plane_count, &(count, _)| plane_count.checked_mul(count));
    let bytes = plane_count
        .and_then(|plane_count| plane_count.checked_mul(len)?.checked_mul(count as usize));
    let plane_count = bytes
        .and(plane_count)
        .filter(|&plane_count| plane_count <= MAX_ROW_SETS)
        .ok_or_else(|| {
            OpError::TooLarge
                .record_arguments(format_args!("row_length={len}, dimensions={dimensions:?}"))
        })?;
    let mut row_sets = Vec::new();
    for plane in 0..plane_count {
        let (_, start) = outer.iter().fold((plane, start), |(rest, offset), &(count, stride)| {
            (rest / count, offset + rest % count * stride)
        });
        append_rows(&mut row_sets, RowSet { start, len, count, stride })?;
    }
    Ok(row_sets)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_offsets(row_sets: &[RowSet]) -> Vec<usize> {
        let starts =
            |rows: RowSet| (0..rows.count as usize).map(move |row| rows.start + row * rows.stride);
        row_sets
            .iter()
            .flat_map(|&rows| starts(rows).flat_map(move |start| start..start + rows.len))
            .collect()
    }

    #[test]
    fn strided_parts_list_their_bytes_in_order() {
        let dimensions =
            || (0..4).flat_map(|count| [0, 1, 2, 3, 4, 6, 9].map(|stride| (count, stride)));
        for (len, a, b, c) in (0..3).flat_map(|len| {
            dimensions().flat_map(move |a| {
                dimensions().flat_map(move |b| [(1, 0), (2, 18), (2, 5)].map(|c| (len, a, b, c)))
            })
        }) {
            let list_steps = |(count, stride): (usize, usize)| (0..count).map(move |n| n * stride);
            let rows = list_steps(c).flat_map(|z| {
                list_steps(b).flat_map(move |y| list_steps(a).map(move |x| 1 + x + y + z))
            });
            let expected: Vec<_> = rows.flat_map(|start| start..start + len).collect();
            assert_eq!(
                list_offsets(&build_strided(1, len, &[a, b, c], 100).unwrap()),
                expected,
                "{len} {a:?} {b:?} {c:?}"
            );
        }
    }

    #[test]
    fn indexed_parts_list_their_bytes_in_order() {
        // Every list of 5 indices below 6, as the base-6 digits of `n`.
        for list in (0..6_usize.pow(5)).map(|n| [1, 6, 36, 216, 1296].map(|unit| n / unit % 6)) {
            let expected: Vec<_> = list.iter().flat_map(|index| 2 * index..2 * index + 2).collect();
            assert_eq!(list_offsets(&build_indexed(2, list, 12).unwrap()), expected, "{list:?}");
        }
    }

    #[test]
    fn regular_layouts_form_one_row_set() {
        assert_eq!(build_strided(0, 8, &[(100, 800), (100, 80_000)], 8_000_000).unwrap().len(), 1);
        assert_eq!(build_indexed(8, (0..1000).step_by(7), 8000).unwrap().len(), 1);
    }

    #[test]
    fn out_of_bounds_parts_are_rejected() {
        assert_eq!(build_strided(1, 8, &[(2, 8)], 16), Err(OpError::OutOfBounds));
        assert_eq!(build_strided(0, 1, &[(usize::MAX, usize::MAX)], 16), Err(OpError::OutOfBounds));
        assert_eq!(build_strided(0, 1, &[(2, 0), (1 << 40, 0)], 16), Err(OpError::TooLarge));
        assert_eq!(build_indexed(8, [2], 23), Err(OpError::OutOfBounds));
    }
}
