//! Tests of adaptive routing: the QP context that is programmed, the capabilities that are reported, and the effect of
//! fences.

use uct_core::Features;
use uct_test_support::{assert_contains, assert_error, connect_nodes};

use super::{Case, DC, RC};
use crate::fixture::{open_pair, try_open};
use crate::mock_hca::find_records;

/// The `sl`, `dp_ordering_0` and `dp_ordering_force` fields of a QP context.
type OrderingFields = [u128; 3];

pub fn list_cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for transport in [RC, DC] {
        // The outcomes are for UCT_IB_AR_ENABLE=auto, try, yes and no. `None` means that opening fails.
        for (fabric, switches, outcomes) in [
            (
                "infiniband",
                "ar_sls=0xd",
                [Some([0, 1, 0]), Some([0, 1, 0]), Some([0, 1, 1]), Some([1, 0, 1])],
            ),
            (
                "adaptive_sl_2",
                "ar_sls=4",
                [Some([0, 1, 0]), Some([2, 1, 0]), Some([2, 1, 1]), Some([0, 0, 1])],
            ),
            (
                "no_adaptive_sl",
                "ar_sls=0",
                [Some([0, 1, 0]), Some([0, 1, 0]), None, Some([0, 0, 1])],
            ),
            (
                "roce",
                "cards=roce",
                [Some([0, 1, 0]), Some([0, 1, 0]), Some([0, 1, 1]), Some([0, 0, 1])],
            ),
            (
                "no_force_capability",
                "cards=roce,force_ordering=no",
                [Some([0, 1, 0]), Some([0, 1, 0]), None, None],
            ),
            (
                "in_order_hca",
                "ordering=0,ar_sls=unknown",
                [Some([0; 3]), Some([0; 3]), None, Some([0; 3])],
            ),
        ] {
            cases.push(Case::new(format!("routing::{transport}::{fabric}"), switches, move || {
                for (ar_enable, outcome) in ["auto", "try", "yes", "no"].into_iter().zip(outcomes) {
                    check_ordering_fields(transport, ar_enable, outcome);
                }
            }));
        }
        for link_layer in ["ib", "roce"] {
            let name = format!(
                "routing::{transport}::puts_are_reordered_only_without_a_fence::{link_layer}"
            );
            cases.push(Case::new(name, format!("cards={link_layer},reorder=1"), move || {
                assert_eq!(count_reordered_puts(transport, "yes", true), 0);
                assert_ne!(
                    count_reordered_puts(transport, "yes", false),
                    0,
                    "the mock HCA does not reorder"
                );
                assert_eq!(count_reordered_puts(transport, "no", false), 0);
            }));
        }
    }
    cases
}

fn check_ordering_fields(transport: &str, ar_enable: &str, expected: Option<OrderingFields>) {
    let overrides = [("ib_ar_enable", ar_enable), ("ib_pci_relaxed_ordering", "no")];
    let Some(expected) = expected else {
        return assert_error(
            try_open(transport, &overrides),
            &["UCT_IB_AR_ENABLE", ar_enable, "try or auto"],
        );
    };
    let [mut client, mut server] = open_pair(transport, &overrides);
    connect_nodes(&mut client, &mut server).unwrap();
    let qp_context = find_records("INIT2RTR_QP").pop().unwrap();
    let bits = ["dp_ordering_0", "dp_ordering_force"];
    assert_eq!(
        [qp_context.get("sl"), qp_context.get(bits[0]), qp_context.get(bits[1])],
        expected,
        "{ar_enable}"
    );
    if transport == DC {
        let dct_context = find_records("CREATE_DCT").pop().unwrap();
        assert_eq!(bits.map(|bit| dct_context.get(bit)), expected[1..], "{ar_enable}");
    }
    assert_eq!(client.capabilities.has(Features::ORDERED), expected[1] == 0, "{ar_enable}");
    assert_contains(client.notes(), &[&format!("service level: {}", expected[0])]);
}

/// Puts two values into the same word 40 times, and returns how often the first put was applied last.
fn count_reordered_puts(transport: &str, ar_enable: &str, use_fence: bool) -> usize {
    let [mut client, mut server] = open_pair(transport, &[("ib_ar_enable", ar_enable)]);
    let [endpoint, _] = connect_nodes(&mut client, &mut server).unwrap();
    let region = server.allocate(8).unwrap();
    let key = client.unpack(endpoint, &region.key());
    let reordered_rounds = (0..40u64).filter(|round| {
        client.interface().cork();
        client.interface().put(&(2 * round).to_ne_bytes(), key.at(0)).unwrap();
        if use_fence {
            client.interface().fence(endpoint).unwrap();
        }
        client.interface().put(&(2 * round + 1).to_ne_bytes(), key.at(0)).unwrap();
        client.flush(endpoint);
        region.signal(0).unwrap() != 2 * round + 1
    });
    reordered_rounds.count()
}
