//! Expands the command line into jobs. It fills in defaults, and rejects combinations that cannot run.
//!
//! A *job* is one measurement: a test with its transport, size and options.

use std::net::IpAddr;
use std::time::Duration;

use clap::ValueEnum;
use ucs::{Error, Result};
use uct::transport::{
    Capabilities, Direction, MAX_COPY, MemoryType, Operation, Registry, Resource, Support, Width,
};
use uct_tools::create_usage_error;

use crate::job::{Job, Layout, PhaseLength, Test};
use crate::options::Options;

/// The tests and sizes that run without `-t`.
const DEFAULT_TESTS: [(Test, usize); 10] = [
    (Test::AmLat, 8),
    (Test::AmBw, 8),
    (Test::PutLat, 8),
    (Test::SignalLat, 8),
    (Test::Fadd, 8),
    (Test::PutBw, 1 << 20),
    (Test::GetBw, 1 << 20),
    (Test::PutBatch, 32 << 10),
    (Test::MsgLat, 8),
    (Test::MsgBw, 1 << 20),
];

/// Up to this size, copying a put is faster than waiting for its completion, on every transport.
const SHORT_PUT_THRESHOLD: usize = 256;
/// Up to this size, a tagged message is sent from a borrowed slice.
const SHORT_MESSAGE_THRESHOLD: usize = 1 << 10;
const MAX_OPERATION_LEN: usize = 1 << 40;

/// Returns the name of the network interface that has `address`.
pub fn find_interface_name(address: IpAddr) -> Option<String> {
    let mut interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    interfaces.find(|interface| interface.ip() == address.to_canonical()).map(|found| found.name)
}

/// Selects a resource of `transport`. In order of preference, its device is `device`, the one that has
/// `local_address`, `peer_device`, or the best one.
pub fn select_resource<'a>(
    registry: &'a Registry,
    transport: &str,
    device: Option<&str>,
    local_address: IpAddr,
    peer_device: Option<&str>,
) -> Result<&'a Resource> {
    if device.is_some() {
        return registry.find(transport, device);
    }
    let routed_device = find_interface_name(local_address);
    let mut preferred_devices = routed_device.as_deref().into_iter().chain(peer_device);
    let allowed = |resource: &&Resource| resource.rejected.is_none() || local_address.is_loopback();
    preferred_devices
        .find_map(|name| registry.find(transport, Some(name)).ok().filter(allowed))
        .map_or_else(|| registry.find(transport, None), Ok)
}

/// Returns the jobs to run. `local_address` is the local address of the control connection.
pub fn create_jobs(
    options: &Options,
    registry: &Registry,
    local_address: IpAddr,
) -> Result<Vec<Job>> {
    let resources = list_candidates(options, registry, local_address)?;
    let (mut jobs, mut first_error) = (Vec::new(), None);
    let sizes = |default| options.sizes.as_ref().map_or(vec![default], |sizes| sizes.0.clone());
    if options.tests.is_empty() {
        let find_default = |test| DEFAULT_TESTS.iter().find(|entry| entry.0 == test).copied();
        let all_tests = Test::value_variants()
            .iter()
            .map(|&test| find_default(test).unwrap_or((test, 8)))
            .collect();
        let tests = if options.verify { all_tests } else { DEFAULT_TESTS.to_vec() };
        for resource in resources {
            for &(test, size) in &tests {
                for size in sizes(size) {
                    match create_job(options, resource, test, size) {
                        Ok(job) => jobs.push(job),
                        Err(error) => first_error = first_error.or(Some(error)),
                    }
                }
            }
        }
    } else {
        for &test in &options.tests {
            let mut attempts = resources.iter().map(|resource| {
                sizes(8).into_iter().map(|size| create_job(options, resource, test, size)).collect()
            });
            let first: Result<Vec<_>> = attempts.next().unwrap_or(Ok(Vec::new()));
            jobs.extend(first.or_else(|error| attempts.find_map(Result::ok).ok_or(error))?);
        }
    }
    if jobs.is_empty() {
        let no_transport =
            Error::unavailable("transports", "none is usable").with_hint("`uct_info` says why");
        return Err(first_error.unwrap_or(no_transport));
    }
    let time = Duration::from_millis(if jobs.len() > 1 { 100 } else { 1000 });
    let time = options.time.unwrap_or(time);
    for job in &mut jobs {
        let length = options.iterations.map_or(PhaseLength::Time(time), PhaseLength::Count);
        let default_warmup = options
            .iterations
            .map_or(PhaseLength::Time(time / 10), |n| PhaseLength::Count(n.div_ceil(10)));
        (job.length, job.warmup) =
            (length, options.warmup.map_or(default_warmup, PhaseLength::Count));
    }
    Ok(jobs)
}

/// Returns one resource for each eligible transport, in order of increasing latency.
fn list_candidates<'a>(
    options: &Options,
    registry: &'a Registry,
    local_address: IpAddr,
) -> Result<Vec<&'a Resource>> {
    let find = |transport| {
        select_resource(registry, transport, options.device.as_deref(), local_address, None)
    };
    if let Some(transport) = &options.transport {
        return Ok(vec![find(transport)?]);
    }
    let reachable =
        registry.usable().filter(|resource| resource.network || local_address.is_loopback());
    let mut found: Vec<_> =
        reachable.filter_map(|resource| find(&resource.transport).ok()).collect();
    found.sort_by_key(|resource| (resource.capabilities.latency_ns, &resource.transport));
    found.dedup_by_key(|resource| resource.transport.clone());
    match &options.device {
        Some(device) if found.is_empty() => {
            Err(Error::unavailable(format_args!("device {device}"), "no usable transport has it"))
        }
        _ => Ok(found),
    }
}

fn create_job(options: &Options, resource: &Resource, test: Test, size: usize) -> Result<Job> {
    let capabilities = &resource.capabilities;
    let supports_host = capabilities.memory.has(MemoryType::Host);
    let memory = options
        .memory
        .unwrap_or([if supports_host { MemoryType::Host } else { MemoryType::Gpu }; 2]);
    let blocks = if test.is_batch() { options.blocks as usize } else { 1 };
    check_usage(options, test, size, blocks)?;
    let create_unsupported_error =
        |reason| Error::unsupported(format_args!("{test} over {resource}"), reason);
    check_support(capabilities, test, size, memory).map_err(create_unsupported_error)?;
    let layout =
        select_layout(options.layout, capabilities, test, size, memory).map_err(|reason| {
            create_usage_error(format_args!("-D for {test} over {resource}"), reason)
        })?;
    let window = options.window.unwrap_or(if test.is_one_at_a_time() { 1 } else { 64 });
    Ok(Job {
        test,
        transport: resource.transport.clone(),
        device: resource.name.clone(),
        automatic: !options.tests.is_empty()
            && options.transport.is_none()
            && options.device.is_none(),
        memory,
        layout,
        size,
        blocks,
        offset: options.offset.into(),
        length: PhaseLength::Count(0),
        warmup: PhaseLength::Count(0),
        // The value that an atomic fetches is predictable only with one outstanding operation.
        window: if options.verify && test.atomic_kind().is_some() { 1 } else { window },
        bidirectional: options.both,
        senders: options.senders as usize,
        wait: options.wait,
        verify: options.verify,
    })
}

fn check_usage(options: &Options, test: Test, size: usize, blocks: usize) -> Result<()> {
    let reason = if test.atomic_kind().is_some() && size != 4 && size != 8 {
        "the size of an atomic must be 4 or 8 bytes"
    } else if test == Test::PutLat && size == 0 {
        "the size must be at least 1 byte, which the receiver polls"
    } else if test.is_batch() && size > u32::MAX as usize {
        "the size of a block must be below 4 GiB"
    } else if size.saturating_mul(blocks) > MAX_OPERATION_LEN {
        "-s times --blocks must not exceed 1 TiB"
    } else if test.is_ping_pong() && (options.both || options.senders > 1) {
        "--both and --senders do not apply to a ping-pong test"
    } else {
        return Ok(());
    };
    Err(create_usage_error(format_args!("{test} with -s {size}"), reason))
}

fn check_support(
    capabilities: &Capabilities,
    test: Test,
    size: usize,
    [initiator_memory, target_memory]: [MemoryType; 2],
) -> Result<(), &'static str> {
    let operation = match test.atomic_kind() {
        Some(kind) => Operation::Atomic(kind, if size == 4 { Width::U32 } else { Width::U64 }),
        None if test.is_active_message() || test.is_tagged() => Operation::Message,
        None if test == Test::SignalLat => Operation::Signal,
        None => Operation::Transfer,
    };
    if capabilities.support(operation) == Support::No {
        Err("the transport does not support this operation")
    } else if test.is_tagged() {
        // Memory that the transport cannot access is staged.
        Ok(())
    } else if test.is_active_message()
        && [initiator_memory, target_memory].contains(&MemoryType::Gpu)
    {
        Err("active messages support only host memory")
    } else if !capabilities.supports_local_memory(initiator_memory)
        || !capabilities.memory.has(target_memory)
    {
        Err("the transport does not support this memory type (-m)")
    } else {
        Ok(())
    }
}

fn select_layout(
    requested: Option<Layout>,
    capabilities: &Capabilities,
    test: Test,
    size: usize,
    memory: [MemoryType; 2],
) -> Result<Layout, String> {
    let (limit, zcopy_threshold) = match test {
        _ if test.is_active_message() => (capabilities.max_message, capabilities.max_message),
        _ if test.is_tagged() => (usize::MAX, SHORT_MESSAGE_THRESHOLD),
        _ => (MAX_COPY, capabilities.max_inline_put.clamp(SHORT_PUT_THRESHOLD, MAX_COPY)),
    };
    let (short, bcopy, zcopy) = (Layout::Short, Layout::Bcopy, Layout::Zcopy);
    let supported: &[Layout] = match test {
        _ if test.atomic_kind().is_some() => &[short],
        _ if test.is_batch() || memory[0] == MemoryType::Gpu => &[zcopy],
        _ if test.is_tagged() && memory[1] == MemoryType::Gpu => &[zcopy],
        _ if test.direction() == Direction::Get => &[zcopy, bcopy],
        Test::SignalLat | Test::MsgLat | Test::MsgBw => &[short, zcopy],
        _ => &[short, bcopy, zcopy],
    };
    match requested {
        None if size > zcopy_threshold
            || memory[1] == MemoryType::Gpu && supported.contains(&zcopy) =>
        {
            Ok(zcopy)
        }
        None => Ok(supported[0]),
        Some(requested) if !supported.contains(&requested) => {
            Err(format!("expected one of {supported:?}").to_lowercase())
        }
        Some(requested) if requested != zcopy && size > limit => {
            Err(format!("size={size} exceeds the copy limit of {limit} bytes; use zcopy"))
        }
        Some(requested) => Ok(requested),
    }
}
