//! Tests of NIC selection on synthetic PCI and NUMA topologies.

use std::fs;
use std::os::unix::fs::symlink;

use super::*;

fn make_location(path: &str, node: u32) -> Location {
    Location {
        pci_path: path.split_whitespace().map(String::from).collect(),
        numa_node: Some(node),
    }
}

fn collect_indices(selections: Option<Vec<Selection>>) -> Vec<usize> {
    selections.unwrap().iter().map(|selection| selection.index).collect()
}

#[test]
fn nearer_hardware_compares_less() {
    let gpu = make_location("host0 root0 up0 down0 up1 down1 gpu", 0);
    let nics = [
        make_location("host0 root0 up0 down0 up1 down2 nic", 0),
        make_location("host0 root0 up0 down3 nic", 0),
        make_location("host0 root1 nic", 0),
        make_location("host1 root0 nic", 0),
        Location::default(),
        make_location("host0 root2 nic", 1),
    ];
    let distances = nics.map(|nic| Topology::default().distance(&gpu, &nic));
    assert!(distances.is_sorted_by(|a, b| a < b), "{distances:?}");
}

#[test]
fn each_gpu_gets_a_nic_under_its_own_switch() {
    let locate_under_switch =
        |switch: u32, leaf| make_location(&format!("host root{switch} up {leaf}"), switch / 2);
    let gpus: Vec<_> = (0..8).map(|i| locate_under_switch(i / 2, format!("down{i} gpu"))).collect();
    let nics: Vec<_> =
        (0..8).rev().map(|i| locate_under_switch(i / 2, format!("side{i} nic"))).collect();
    let topology = Topology::default();
    let expected = [6, 7, 4, 5, 2, 3, 0, 1];
    assert_eq!(collect_indices(topology.assign_balanced(&gpus, &nics)), expected);
    let independent =
        (0..8).map(|rank| topology.select_nearest(&gpus[rank], &nics, rank)).collect();
    assert_eq!(collect_indices(independent), expected);
}

#[test]
fn ranks_that_alternate_sockets_still_use_every_nic() {
    let ranks: Vec<_> = (0..8).map(|rank| make_location("", rank % 2)).collect();
    let nics = [
        make_location("a", 0),
        make_location("b", 0),
        make_location("c", 1),
        make_location("d", 1),
    ];
    assert_eq!(
        collect_indices(Topology::default().assign_balanced(&ranks, &nics)),
        [0, 2, 1, 3, 0, 2, 1, 3]
    );
}

#[test]
fn ties_are_balanced_for_any_counts() {
    let topology = Topology::default();
    for (ranks, nics) in (0..12).flat_map(|ranks| (1..12).map(move |nics| (ranks, nics))) {
        let chosen = topology
            .assign_balanced(&vec![make_location("", 0); ranks], &vec![make_location("", 0); nics]);
        assert_eq!(collect_indices(chosen), (0..ranks).map(|rank| rank % nics).collect::<Vec<_>>());
    }
    assert_eq!(topology.assign_balanced(&[Location::default()], &[]), None);
    assert_eq!(topology.select_nearest(&Location::default(), &[], 3), None);
}

#[test]
fn independent_ranks_use_every_nic_with_block_or_round_robin_placement() {
    for (nodes, per_node) in (1..5).flat_map(|nodes| (1..7).map(move |nics| (nodes, nics))) {
        let node = |number| (number, NumaNode { cpus: vec![number], ..NumaNode::default() });
        let topology = Topology { nodes: (0..nodes).map(node).collect(), ..Topology::default() };
        let nics: Vec<_> =
            (0..nodes * per_node).map(|nic| make_location("", nic / per_node)).collect();
        for node_of in [&(|rank| rank % nodes) as &dyn Fn(u32) -> u32, &|rank| rank / per_node] {
            let rank = |n| LocalRank {
                index: n as usize,
                location: make_location("", node_of(n)),
                gpus: Vec::new(),
            };
            let mut used = collect_indices(
                (0..nodes * per_node).map(|n| topology.select_for_rank(&rank(n), &nics)).collect(),
            );
            used.sort_unstable();
            assert_eq!(
                used,
                (0..nics.len()).collect::<Vec<_>>(),
                "{nodes} nodes of {per_node} NICs"
            );
        }
    }
}

#[test]
fn ranks_spread_by_their_gpus_whichever_gpu_each_has() {
    let gpus: Vec<_> = (0..2).map(|gpu| make_location(&format!("host gpu{gpu}"), 0)).collect();
    let nics = vec![make_location("", 0); 3];
    let rank = |(number, gpu): (usize, usize)| LocalRank {
        index: number,
        location: gpus[gpu].clone(),
        gpus: gpus.clone(),
    };
    let chosen = [(0, 1), (1, 0), (2, 1), (3, 0)]
        .map(|r| Topology::default().select_for_rank(&rank(r), &nics).unwrap().index);
    assert_eq!(chosen, [1, 0, 0, 2]);
}

#[test]
fn locations_are_read_from_sysfs() {
    let sysfs = tempfile::tempdir().unwrap();
    let write = |file: &str, text: &str| {
        let file = sysfs.path().join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    };
    let function = "devices/pci0000:3a/0000:3a:00.0/0000:3b:00.0";
    write(&format!("{function}/numa_node"), "2\n");
    write(&format!("{function}/infiniband/mlx5_0/fw_ver"), "");
    write("devices/system/node/online", "0,2\n");
    write("devices/system/node/node0/cpulist", "0-1,4\n");
    write("devices/system/node/node0/distance", "10 32\n");
    write("bus/pci/devices/.keep", "");
    symlink(sysfs.path().join(function), sysfs.path().join("bus/pci/devices/0000:3b:00.0"))
        .unwrap();

    let topology = Topology::read_from(sysfs.path());
    let nic = topology.locate_device(&sysfs.path().join(function).join("infiniband/mlx5_0"));
    assert_eq!(nic, make_location("pci0000:3a 0000:3a:00.0 0000:3b:00.0", 2));
    assert_eq!(topology.locate_pci("00000000:3B:00.0"), nic);
    assert_eq!(topology.locate_pci("3b:00.0"), nic);
    assert_eq!(topology.locate_pci("0000:../.."), Location::default());
    assert_eq!(topology.locate_cpus(&[1, 2]), Location::default());
    assert_eq!(
        topology.distance(&topology.locate_cpus(&[1, 4]), &nic),
        Distance::OtherNode { cost: 32 }
    );
}
