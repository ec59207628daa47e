//! The blocks of a batch that are converted while they are posted.

use std::borrow::Cow;

use super::packing::PackingState;
use super::selection::SelectedBlocks;
use crate::interface::step::EndpointContext;
use crate::provider::{RmaDescriptor, Token};
use crate::{Direction, OpError};

/// The progress of posting one part of a batch. It borrows from the batch, and copies only if it has to be queued.
pub(in crate::interface) enum BatchTransfer<'a> {
    /// Index pairs, which are expanded to descriptors.
    Selected(SelectedBlocks<'a>),
    /// `descriptors[posted_count..]` on the emulated route, where small blocks are gathered into messages.
    Emulated { direction: Direction, descriptors: Cow<'a, [RmaDescriptor]>, posted_count: usize },
    /// `descriptors` on a native route, where small blocks are packed into contiguous transfers.
    Packed { direction: Direction, descriptors: Cow<'a, [RmaDescriptor]>, state: PackingState },
}

impl BatchTransfer<'_> {
    pub fn into_owned(self) -> BatchTransfer<'static> {
        match self {
            Self::Selected(blocks) => BatchTransfer::Selected(blocks.into_owned()),
            Self::Emulated { direction, descriptors, posted_count } => {
                let descriptors = descriptors[posted_count..].to_vec().into();
                BatchTransfer::Emulated { direction, descriptors, posted_count: 0 }
            }
            Self::Packed { direction, descriptors, state } => BatchTransfer::Packed {
                direction,
                descriptors: descriptors.into_owned().into(),
                state,
            },
        }
    }

    /// Posts as many blocks as possible for `op`. After `WouldBlock`, call this method again to continue.
    pub fn execute(&mut self, context: &mut EndpointContext<'_>, op: Token) -> Result<(), OpError> {
        match self {
            Self::Selected(blocks) => blocks.execute(context, op),
            Self::Emulated { direction, descriptors, posted_count } => {
                while *posted_count < descriptors.len() {
                    *posted_count +=
                        context.emulate_transfers(*direction, &descriptors[*posted_count..], op)?;
                    context.operations[op].started = true;
                }
                Ok(())
            }
            Self::Packed { direction, descriptors, state } => {
                state.post(context, *direction, descriptors, op)
            }
        }
    }
}
