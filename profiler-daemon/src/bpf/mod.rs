//! The kernel side: loading the programs, their maps, and the perf events that drive them.

#![expect(unsafe_code, reason = "raw system calls and memory shared with the kernel")]

mod btf;
mod lease;
mod lock_up;
mod object;
mod perf;
mod scheduler;
mod shared;
mod uprobe;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, anyhow, ensure};
use aya::maps::{HashMap, Map, MapData, RingBuf};
use aya::programs::{PerfEvent, ProgramFd, RawTracePoint};
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use profiler_common::maps::{Counters, MAX_PROCESSES, Mapping, SESSION_SLOTS, SessionKey, View};
use profiler_common::native::{Row, Table};
use profiler_common::probe::{MAX_COUNTED_STACKS, ProbeControl, ProbeCounters};
use profiler_common::ration::Ration;
use profiler_common::runtime::Vm;
use profiler_common::runtime::python::Layout;
use profiler_kernel::host::BTF_PATH;

pub(crate) use self::lease::{KeeperFiles, LeaseMaps, TracerWatch};
use self::perf::EventRing;
pub(crate) use self::perf::Timer;
pub(crate) use self::scheduler::Scheduler;
pub(crate) use self::shared::{Arena, Lease, SharedArray};
pub(crate) use self::uprobe::{Attached, UprobeProgram};

const PROGRAMS: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/programs.o"));
const RING_BYTES_PER_CPU: u32 = 2 << 20;
const RING_BYTES: std::ops::RangeInclusive<u32> = 8 << 20..=64 << 20;
/// How many threads can be inside a probe at once.
const PROBES_AT_ONCE: std::ops::RangeInclusive<u32> = 8..=32;
const MAPPING_ENTRIES: u32 = 128 * 1024;

/// Gives aya a value that is plain data by bytemuck's rules.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Plain<T>(T);

// SAFETY: `bytemuck::Pod` promises all that `aya::Pod` asks.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

/// A hash map whose failures are not errors: a missing entry only makes the kernel do less.
pub(crate) struct KernelMap<K, V>(HashMap<MapData, Plain<K>, Plain<V>>);

impl<K: bytemuck::Pod, V: bytemuck::Pod> KernelMap<K, V> {
    pub(crate) fn insert(&mut self, key: K, value: V) -> bool {
        self.0.insert(Plain(key), Plain(value), 0).is_ok()
    }

    pub(crate) fn get(&self, key: K) -> Option<V> {
        self.0.get(&Plain(key), 0).ok().map(|value| value.0)
    }

    pub(crate) fn keys(&self) -> Vec<K> {
        self.0.keys().take(2 * MAX_PROCESSES as usize).filter_map(|key| Some(key.ok()?.0)).collect()
    }

    pub(crate) fn remove(&mut self, key: K) {
        let _ = self.0.remove(&Plain(key));
    }
}

/// The maps that describe processes.
pub(crate) struct ProcessMaps {
    pub(crate) chosen: KernelMap<u64, u64>,
    pub(crate) views: KernelMap<u32, View>,
    pub(crate) starts: KernelMap<u32, u64>,
    pub(crate) mappings: Arena<Mapping>,
    pub(crate) layouts: SharedArray<Layout>,
    pub(crate) machines: Arena<Vm>,
}

/// The maps that hold unwind tables.
pub(crate) struct TableMaps {
    pub(crate) tables: SharedArray<Table>,
    pub(crate) rows: Arena<Row>,
}

/// The maps of the uprobe program, and the program once it is needed.
pub(crate) struct ProbeMaps {
    pub(crate) control: SharedArray<ProbeControl>,
    pub(crate) mishaps: SharedArray<ProbeCounters>,
    pub(crate) hits: KernelMap<u64, u64>,
    pub(crate) leases: LeaseMaps,
    tracer_watch: std::rc::Weak<aya::programs::raw_trace_point::RawTracePointLink>,
    all: std::collections::HashMap<String, OwnedFd>,
    probes_at_once: u32,
    program: Option<UprobeProgram>,
}

impl ProbeMaps {
    fn program(&mut self) -> Result<&UprobeProgram> {
        match &mut self.program {
            Some(program) => Ok(program),
            empty => {
                // Until now these had one entry, since most daemons never probe.
                enlarge(&mut self.all, "PROBE_SCRATCH", self.probes_at_once)?;
                self.hits =
                    KernelMap(Map::HashMap(enlarge(&mut self.all, "HITS", MAX_COUNTED_STACKS)?).try_into()?);
                Ok(empty.insert(UprobeProgram::load(&self.all)?))
            }
        }
    }
}

/// Replaces a map that no loaded program uses.
fn enlarge(
    all: &mut std::collections::HashMap<String, OwnedFd>,
    name: &str,
    entries: u32,
) -> Result<MapData> {
    let small = MapData::from_fd(all[name].try_clone()?)?.info()?;
    let large = aya_obj::Map::new_from_params(
        small.map_type()? as u32,
        small.key_size(),
        small.value_size(),
        entries,
        0,
    );
    let large = MapData::create(large, name, None)?;
    all.insert(name.into(), large.fd().as_fd().try_clone_to_owned()?);
    Ok(large)
}

pub(crate) struct Loaded {
    pub(crate) probes: ProbeMaps,
    pub(crate) kernel: Kernel,
    pub(crate) scheduler: Scheduler,
    pub(crate) processes: ProcessMaps,
    pub(crate) tables: TableMaps,
    pub(crate) known_code: SharedArray<u64>,
    pub(crate) known_cgroups: SharedArray<u64>,
}

/// The loaded programs and what they send. Dropping it detaches them.
pub(crate) struct Kernel {
    programs: Ebpf,
    on_tick: ProgramFd,
    records: RingBuf<MapData>,
    log: EbpfLogger<&'static dyn log::Log>,
    counters: SharedArray<Counters>,
    pub(crate) rations: SharedArray<Ration>,
    events: Vec<EventRing>,
}

pub(crate) fn load(unwind_rows: u32, allows_unsafe_kernel: bool) -> Result<Loaded> {
    // aya reads the same large file meanwhile.
    let layout = std::thread::spawn(|| {
        let btf = std::fs::read(BTF_PATH).with_context(|| format!("cannot read {BTF_PATH}"))?;
        btf::kernel_layout(&btf, crate::labels::v1_controller())
    });
    let namespace =
        std::fs::metadata("/proc/self/ns/pid").context("cannot read /proc/self/ns/pid")?.ino() as u32;
    let possible_cpus =
        aya::util::nr_cpus().map_err(|(path, error)| anyhow!("cannot read {path}: {error}"))? as u32;
    let online_cpus =
        aya::util::online_cpus().map_err(|(path, error)| anyhow!("cannot read {path}: {error}"))?;
    let ring_bytes = (online_cpus.len() as u32).min(1024).next_power_of_two() * RING_BYTES_PER_CPU;

    let probes_at_once = (2 * possible_cpus).clamp(*PROBES_AT_ONCE.start(), *PROBES_AT_ONCE.end());

    let running = profiler_kernel::host::Kernel::running();
    let preallocated =
        (!running.version.allocates_in_tracepoints()).then(|| object::preallocating("WAITS")).transpose()?;
    let mut loader = EbpfLoader::new();
    let layout = Plain(layout.join().expect("a panic ends the daemon")?);
    let mut programs = loader
        .override_global("KERNEL_LAYOUT", &layout, true)
        .override_global("PID_NAMESPACE", &namespace, true)
        .map_max_entries("RECORDS", ring_bytes.clamp(*RING_BYTES.start(), *RING_BYTES.end()))
        .override_global("PROBES_AT_ONCE", &probes_at_once, true)
        .map_max_entries("SCRATCH", possible_cpus)
        .map_max_entries("BRIEF_SCRATCH", possible_cpus + 1)
        .map_max_entries("COUNTERS", possible_cpus * SESSION_SLOTS)
        .map_max_entries("MAPPINGS", MAPPING_ENTRIES)
        .load(preallocated.as_deref().map_or(PROGRAMS, bytemuck::cast_slice))
        .context("the kernel refused the BPF maps")?;
    if !allows_unsafe_kernel {
        lock_up::refuse_if_unpatched(&running, &mut programs)?;
    }

    for (name, tracepoint) in [("on_fork", "sched_process_fork"), ("on_exec", "sched_process_exec")] {
        let program: &mut RawTracePoint = programs.program_mut(name).context(name)?.try_into()?;
        program.load().with_context(|| format!("the kernel refused the program {name}"))?;
        program.attach(tracepoint).with_context(|| format!("cannot attach to {tracepoint}"))?;
    }
    let on_tick: &mut PerfEvent = programs.program_mut("on_tick").context("on_tick")?.try_into()?;
    on_tick
        .load()
        .map_err(|error| anyhow!("the kernel refused the sampler: {}", verdict(&error.to_string())))?;
    let on_tick = on_tick.fd()?.try_clone()?;
    let descriptor = |(name, map): (&str, &Map)| match map {
        Map::Array(data)
        | Map::PerCpuArray(data)
        | Map::HashMap(data)
        | Map::RingBuf(data)
        | Map::ArrayOfMaps(data) => Ok((name.to_owned(), data.fd().as_fd().try_clone_to_owned()?)),
        _ => Err(anyhow!("the map {name} is of an unexpected kind")),
    };
    let all = programs.maps().map(descriptor).collect::<Result<_>>()?;
    let log = EbpfLogger::init(&mut programs)?;

    let mut take = |name: &'static str| -> Result<Map> { programs.take_map(name).context(name) };
    let processes = ProcessMaps {
        chosen: KernelMap(take("CHOSEN")?.try_into()?),
        views: KernelMap(take("VIEWS")?.try_into()?),
        starts: KernelMap(take("STARTS")?.try_into()?),
        mappings: Arena::new(SharedArray::new(take("MAPPINGS")?)?),
        layouts: SharedArray::new(take("LAYOUTS")?)?,
        machines: Arena::new(SharedArray::new(take("MACHINES")?)?),
    };
    let tables = TableMaps {
        tables: SharedArray::new(take("TABLES")?)?,
        rows: Arena::new(SharedArray::growing(take("ROWS")?, "ROWS", unwind_rows)?),
    };
    let probes = ProbeMaps {
        control: SharedArray::new(take("PROBE_CONTROL")?)?,
        mishaps: SharedArray::new(take("PROBE_COUNTERS")?)?,
        hits: KernelMap(take("HITS")?.try_into()?),
        leases: LeaseMaps::among(&all)?,
        tracer_watch: std::rc::Weak::new(),
        all,
        probes_at_once,
        program: None,
    };
    let scheduler = Scheduler {
        control: SharedArray::new(take("WAIT_CONTROL")?)?,
        slots: SharedArray::new(take("WAIT_SLOTS")?)?,
        threads: KernelMap(take("WAITS")?.try_into()?),
        lost_ends: SharedArray::new(take("LOST_WAIT_ENDS")?)?,
        links: Vec::new(),
    };
    let known_code = SharedArray::new(take("KNOWN_CODE")?)?;
    let known_cgroups = SharedArray::new(take("KNOWN_CGROUPS")?)?;
    let (records, counters) = (take("RECORDS")?.try_into()?, SharedArray::new(take("COUNTERS")?)?);
    let rations = SharedArray::new(take("RATIONS")?)?;
    let open = |cpu| {
        EventRing::open(cpu)
            .with_context(|| format!("cannot open a perf event on CPU {cpu} (`profctl doctor` may say why)"))
    };
    let events = online_cpus.into_iter().map(open).collect::<Result<_>>()?;
    let kernel = Kernel { programs, on_tick, records, log, counters, rations, events };
    Ok(Loaded { probes, kernel, scheduler, processes, tables, known_code, known_cgroups })
}

/// The end of the verifier's log, which runs to megabytes.
fn verdict(log: &str) -> String {
    log.lines().rev().filter(|line| !line.starts_with("subprog ")).take(8).collect::<Vec<_>>().join(" < ")
}

impl Kernel {
    pub(crate) fn cpus(&self) -> usize {
        self.events.len()
    }

    /// Follows CPUs that have come online. True if any has, and so every timer must start again.
    /// An event does not survive its CPU's going offline, as all but one do when the machine sleeps.
    pub(crate) fn follow_cpus(&mut self) -> bool {
        self.events.retain_mut(EventRing::is_alive);
        let mut online = aya::util::online_cpus().unwrap_or_default();
        online.retain(|cpu| self.events.iter().all(|ring| ring.cpu != *cpu));
        let before = self.events.len();
        self.events.extend(online.into_iter().filter_map(|cpu| EventRing::open(cpu).ok()));
        self.events.len() > before
    }

    pub(crate) fn start_timer(&self, session: SessionKey, period_ns: u64) -> Result<Timer> {
        let limit = "/proc/sys/kernel/perf_event_max_sample_rate";
        let most_hz: u64 = std::fs::read_to_string(limit).context(limit)?.trim().parse()?;
        ensure!(
            1_000_000_000 / period_ns <= most_hz,
            "the kernel allows at most {most_hz} samples a second: lower the frequency or raise {limit}"
        );
        Timer::start(&self.events, self.on_tick.as_fd(), session, period_ns).context("cannot start the timer")
    }

    /// The descriptors that become readable when there is something to drain.
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        // SAFETY: the ring buffer owns the descriptor for as long as `self` is borrowed.
        let records = unsafe { BorrowedFd::borrow_raw(self.records.as_raw_fd()) };
        self.events.iter().map(AsFd::as_fd).chain([records])
    }

    /// Passes on what the programs have sent, and their log messages to our log.
    pub(crate) fn drain_records(&mut self, mut receive: impl FnMut(&[u8])) {
        while let Some(record) = self.records.next() {
            receive(&record);
        }
        self.log.flush();
    }

    /// Passes on perf's records of mappings, forks, execs and exits. If a ring had filled up, gives the
    /// time from which some may be missing.
    pub(crate) fn drain_events(&mut self, mut receive: impl FnMut(&[u8])) -> Option<u64> {
        self.events.iter_mut().filter_map(|ring| ring.drain(&mut receive)).min()
    }

    /// A slot's counters over all CPUs, since the programs were loaded.
    pub(crate) fn counters(&self, slot: u32) -> Counters {
        sum_of_cpus(&self.counters, slot)
    }
}

fn sum_of_cpus(counters: &SharedArray<Counters>, slot: u32) -> Counters {
    let of_cpus = (slot..counters.len()).step_by(SESSION_SLOTS as usize);
    of_cpus.filter_map(|index| counters.get(index)).fold(Counters::default(), |sum, cpu| Counters {
        taken: sum.taken + cpu.taken,
        ring_full: sum.ring_full + cpu.ring_full,
    })
}
