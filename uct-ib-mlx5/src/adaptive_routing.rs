//! Maps `UCT_IB_AR_ENABLE` to a service level and to the `dp_ordering` bits of a QP.
//!
//! InfiniBand switches route adaptively only on the service levels that the subnet manager has
//! enabled, and RoCE switches only for QPs with out-of-order data placement. The provider enables
//! that for RDMA reads and writes at most, because sends must stay in order.

use ucs::settings::Switch;
use ucs::{Error, Result};

/// The adaptive routing capabilities of one transport on one port.
#[derive(Clone, Copy, Debug, Default)]
pub struct RoutingCaps {
    /// Whether the HCA supports out-of-order data placement. Only DEVX can query that.
    pub supports_out_of_order: Option<bool>,
    /// Whether the provider can set `dp_ordering`, which requires QPs that are created with DEVX.
    pub can_set_ordering: bool,
    /// Whether `dp_ordering_force` can override the administrator's configuration of the HCA.
    pub can_force_ordering: bool,
    pub is_infiniband: bool,
    /// The mask of InfiniBand service levels with adaptive routing, if it is known.
    pub adaptive_sl_mask: Option<u16>,
}

/// The selected service level and ordering bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoutingConfig {
    pub service_level: u8,
    /// The value of `dp_ordering_0`, which allows out-of-order RDMA reads and writes.
    pub allow_out_of_order: bool,
    /// The value of `dp_ordering_force`.
    pub force_ordering: bool,
    /// Whether data is certain to be placed in order.
    pub is_in_order: bool,
    /// The reason for the selection, as `uct_info` prints it.
    pub reason: &'static str,
}

impl RoutingCaps {
    /// Applies `switch`, the value of `UCT_IB_AR_ENABLE`. If there is a `requested_sl`, no other
    /// service level is considered.
    pub fn select_routing(
        &self,
        switch: Switch,
        requested_sl: Option<u8>,
    ) -> Result<RoutingConfig> {
        let candidate_mask = requested_sl.map_or(u16::MAX, |sl| 1 << sl);
        let find_lowest = |mask: u16| (mask != 0).then_some(mask.trailing_zeros() as u8);
        let adaptive_sl = self.adaptive_sl_mask.and_then(|mask| find_lowest(mask & candidate_mask));
        // `None` if the mask is unknown, and `Some(None)` if every candidate is adaptive.
        let static_sl = self.adaptive_sl_mask.map(|mask| find_lowest(!mask & candidate_mask));
        let can_reorder = self.can_set_ordering && self.supports_out_of_order == Some(true);
        let can_force = can_reorder && self.can_force_ordering;
        let default = RoutingConfig {
            service_level: requested_sl.unwrap_or(0),
            allow_out_of_order: can_reorder,
            force_ordering: false,
            is_in_order: self.supports_out_of_order == Some(false),
            reason: match self.supports_out_of_order {
                Some(false) => "the HCA has no out-of-order data placement",
                _ if can_reorder => "allowed, if the HCA and the fabric are configured for it",
                _ => "the HCA's configuration decides, because the QPs are not created with DEVX",
            },
        };
        let reject = |value: &str, cause: &str| {
            Err(Error::unsupported(format!("UCT_IB_AR_ENABLE={value}"), cause)
                .with_hint("set it to try or auto"))
        };
        match switch {
            Switch::Auto => Ok(default),
            Switch::Try => Ok(RoutingConfig {
                service_level: adaptive_sl.unwrap_or(default.service_level),
                ..default
            }),
            Switch::Yes if !can_reorder => reject("yes", default.reason),
            Switch::Yes if !can_force => {
                reject("yes", "the HCA does not support dp_ordering_force")
            }
            Switch::Yes if self.is_infiniband && adaptive_sl.is_none() => {
                reject("yes", "no service level that UCT_IB_SL allows is known to route adaptively")
            }
            Switch::Yes => Ok(RoutingConfig {
                service_level: adaptive_sl.unwrap_or(default.service_level),
                force_ordering: true,
                reason: "required by UCT_IB_AR_ENABLE",
                ..default
            }),
            Switch::No if static_sl == Some(None) => {
                reject("no", "every service level that UCT_IB_SL allows routes adaptively")
            }
            Switch::No if !(default.is_in_order || can_force || static_sl.is_some()) => reject(
                "no",
                "the HCA may be configured for out-of-order placement, and that cannot be overridden",
            ),
            Switch::No => Ok(RoutingConfig {
                service_level: static_sl.flatten().unwrap_or(default.service_level),
                allow_out_of_order: false,
                force_ordering: can_force,
                is_in_order: true,
                reason: "disabled by UCT_IB_AR_ENABLE",
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Switch::{Auto, No, Try, Yes};

    const ROCE: RoutingCaps = RoutingCaps {
        supports_out_of_order: Some(true),
        can_set_ordering: true,
        can_force_ordering: true,
        is_infiniband: false,
        adaptive_sl_mask: None,
    };
    const IB: RoutingCaps =
        RoutingCaps { is_infiniband: true, adaptive_sl_mask: Some(0b1101), ..ROCE };

    /// Returns `service_level`, `allow_out_of_order`, `force_ordering` and `is_in_order`.
    fn select(
        caps: RoutingCaps,
        switch: Switch,
        requested_sl: Option<u8>,
    ) -> Option<(u8, bool, bool, bool)> {
        let RoutingConfig {
            service_level, allow_out_of_order, force_ordering, is_in_order, ..
        } = caps.select_routing(switch, requested_sl).ok()?;
        Some((service_level, allow_out_of_order, force_ordering, is_in_order))
    }

    #[test]
    fn infiniband_selects_the_lowest_matching_service_level() {
        let adaptive_from_sl_4 = RoutingCaps { adaptive_sl_mask: Some(0xf0), ..IB };
        assert_eq!(select(adaptive_from_sl_4, Auto, None), Some((0, true, false, false)));
        assert_eq!(select(adaptive_from_sl_4, Try, None), Some((4, true, false, false)));
        assert_eq!(select(adaptive_from_sl_4, Yes, None), Some((4, true, true, false)));
        assert_eq!(select(IB, No, None), Some((1, false, true, true)));
    }

    #[test]
    fn requested_service_level_is_used_or_rejected() {
        assert_eq!(select(IB, Try, Some(1)), Some((1, true, false, false)));
        assert_eq!(select(IB, Yes, Some(1)), None);
        assert_eq!(select(IB, No, Some(2)), None);
        assert_eq!(select(ROCE, Yes, Some(3)), Some((3, true, true, false)));
    }

    #[test]
    fn yes_and_no_fail_if_the_result_cannot_be_guaranteed() {
        let without_force = RoutingCaps { can_force_ordering: false, ..ROCE };
        for caps in [without_force, RoutingCaps::default()] {
            assert_eq!((select(caps, Yes, None), select(caps, No, None)), (None, None));
        }
        assert_eq!(select(RoutingCaps { adaptive_sl_mask: None, ..IB }, Yes, None), None);
        assert_eq!(select(RoutingCaps::default(), Try, None), Some((0, false, false, false)));
    }

    #[test]
    fn hca_without_out_of_order_placement_is_in_order() {
        let in_order_only = RoutingCaps { supports_out_of_order: Some(false), ..ROCE };
        assert_eq!(select(in_order_only, Auto, None), Some((0, false, false, true)));
        assert_eq!(select(in_order_only, No, None), Some((0, false, false, true)));
        assert_eq!(select(in_order_only, Yes, None), None);
    }
}
