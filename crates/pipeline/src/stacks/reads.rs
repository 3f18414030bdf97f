//! What a worker reads from a process's memory for samples that wait.

use std::collections::BTreeSet;
use std::rc::Rc;

use foldhash::HashMap;
use profiler_common::record::PythonEntry;
use profiler_common::walk::WalkEnd;
use profiler_model::inspection::{Failure, JitListing, ReadCode, Reply, Request};
use profiler_model::record::RawSample;
use profiler_model::time::SECOND;

use super::blocker::Read;
use super::sample::Sample;
use crate::code::{CodeCatalog, UNKNOWN_BUILTIN, UNKNOWN_CODE};
use crate::processes::Program;
use crate::protocol::Ticket;
use crate::retry::Retry;
use crate::round::Round;

/// For one request.
const MOST_CODES: usize = 1024;
const MOST_SAMPLE_BYTES: usize = 4 << 20;
/// A process that has gone is not asked about again for so long.
const KEEP_FAILURE_NS: u64 = 60 * SECOND;

fn is_unread(entry: &PythonEntry) -> bool {
    entry.code != 0 && entry.code & PythonEntry::ID_BIT == 0 && entry.code != UNKNOWN_CODE.0
}

/// The entries that have an address for their code, and no id.
pub(super) fn unread_code(raw: &RawSample) -> impl Iterator<Item = &PythonEntry> {
    let entries = if raw.header.code_salt == 0 { &[] } else { raw.interpreted() };
    entries.iter().filter(|entry| is_unread(entry))
}

pub(super) fn give_up_on_code(raw: &mut RawSample) {
    raw.interpreted_mut().iter_mut().filter(|entry| is_unread(entry)).for_each(give_up_on);
}

fn give_up_on(entry: &mut PythonEntry) {
    entry.code = if entry.is_builtin() { UNKNOWN_BUILTIN.0 } else { UNKNOWN_CODE.0 };
}

/// A sample, as long as it waits.
fn sample_key(raw: &RawSample) -> (u32, u64, u64) {
    (raw.header.tid, raw.header.time_ns, raw.header.session)
}

/// One kind of read of one program. One request is under way at a time.
pub(super) struct Reader {
    read: Read,
    program: Rc<Program>,
    pub(super) retry: Retry,
    asked_ns: u64,
    codes: Vec<(u64, u64)>,
    samples: Vec<(u32, u64, u64)>,
    addresses: Vec<u64>,
}

impl Reader {
    pub(super) fn new(read: Read, program: Rc<Program>) -> Self {
        let (retry, codes, samples, addresses) = Default::default();
        Self { read, program, retry, asked_ns: 0, codes, samples, addresses }
    }

    pub(super) fn is_idle(&self, now_ns: u64) -> bool {
        !self.retry.is_asking() && (!self.retry.is_failing() || self.asked_ns + KEEP_FAILURE_NS < now_ns)
    }

    /// Asks for what the first of `samples` lack, if no request is under way.
    pub(super) fn ask(&mut self, samples: &[Sample], round: &mut Round) {
        let runtimes = self.program.runtimes();
        let attachment = if self.read == Read::Code { runtimes.interpreter() } else { runtimes.vm() };
        let Some(newest) = samples.last().filter(|_| self.retry.is_due(round.now.ns)) else { return };
        let (ticket, request) =
            match (self.read, attachment.map(|attachment| attachment.instance_for_worker())) {
                (Read::JitCode, _) => {
                    let addresses = samples.iter().map(|sample| sample.raw.header.registers.address());
                    self.addresses = BTreeSet::from_iter(addresses).into_iter().take(MOST_CODES).collect();
                    let descriptors = self.program.jit.borrow().descriptors.clone();
                    let request = Request::ReadJitCode { descriptors, addresses: self.addresses.clone() };
                    (Ticket::ReadJitCode(self.program.id), request)
                }
                (_, None) => return,
                (Read::Code, Some(instance)) => {
                    let entries = samples.iter().flat_map(|sample| unread_code(&sample.raw));
                    let entries: HashMap<_, _> = entries.map(|entry| (entry.unread_key(), *entry)).collect();
                    let entries: Vec<PythonEntry> = entries.into_values().take(MOST_CODES).collect();
                    self.codes = entries.iter().map(PythonEntry::unread_key).collect();
                    (
                        Ticket::ReadCode(self.program.id),
                        Request::ReadCode { instance, salt: newest.raw.header.code_salt, entries },
                    )
                }
                (Read::VmFrames, Some(instance)) => {
                    let mut bytes = 0;
                    let batch = samples.iter().take_while(|sample| {
                        let had_room = bytes < MOST_SAMPLE_BYTES;
                        bytes += sample.raw.bytes();
                        had_room
                    });
                    let samples: Vec<RawSample> = batch.map(|sample| (*sample.raw).clone()).collect();
                    self.samples = samples.iter().map(sample_key).collect();
                    (Ticket::StepThroughVm(self.program.id), Request::StepThroughVm { instance, samples })
                }
            };
        self.retry.begin(round.now.ns);
        self.asked_ns = round.now.ns;
        round.inspect(ticket, self.program.memory(newest.thread.tid), request);
    }

    /// Gives the samples what was read. After a failure they go on without it.
    pub(super) fn take_reply(
        &mut self,
        reply: Result<Reply, Failure>,
        samples: &mut [Sample],
        codes: &mut CodeCatalog,
        round: &mut Round,
    ) {
        self.retry.settle(reply.as_ref().err(), round.now.ns);
        match (self.read, reply) {
            (Read::Code, Ok(Reply::Code(read, parts))) => {
                parts.into_iter().for_each(|part| codes.learn(part, round.now.ns));
                let read = read.into_iter().chain(std::iter::repeat(ReadCode::Unknown));
                let read: HashMap<_, _> = self.codes.drain(..).zip(read).collect();
                for code in read.values() {
                    if let ReadCode::Code { id, is_settled: true, .. } = code {
                        codes.settle(*id, round);
                    }
                }
                // Later, another code object may lie at the same address.
                let asked = samples.iter_mut().filter(|sample| sample.received_ns <= self.asked_ns);
                asked.for_each(|sample| give_code(&mut sample.raw, &read));
            }
            (Read::Code, _) => samples.iter_mut().for_each(|sample| give_up_on_code(&mut sample.raw)),
            (Read::JitCode, reply) => {
                let listing = match reply {
                    Ok(Reply::JitCode(listing)) => listing,
                    _ if self.retry.is_failing() => return,
                    _ => JitListing { is_empty: true, functions: Vec::new() },
                };
                self.program.jit.borrow_mut().learn(&self.addresses, listing, round.now.ns);
            }
            (Read::VmFrames, reply) => {
                let walked = if let Ok(Reply::Samples(walked, _)) = reply { walked } else { Vec::new() };
                let mut walked: HashMap<_, _> = walked
                    .into_iter()
                    .filter(RawSample::is_well_formed)
                    .map(|raw| (sample_key(&raw), raw))
                    .collect();
                for raw in samples
                    .iter_mut()
                    .map(|sample| &mut sample.raw)
                    .filter(|raw| self.samples.contains(&sample_key(raw)))
                {
                    let walked = walked.remove(&sample_key(raw));
                    give_frames(raw, walked);
                }
            }
        }
    }
}

fn give_code(raw: &mut RawSample, read: &HashMap<(u64, u64), ReadCode>) {
    let garbage = raw.interpreted_mut().iter_mut().position(|entry| {
        match read.get(&entry.unread_key()).filter(|_| is_unread(entry)) {
            Some(ReadCode::Code { id, function, .. }) => {
                (entry.code, entry.position) =
                    (id.0 | PythonEntry::ID_BIT, function.unwrap_or(entry.position))
            }
            Some(ReadCode::Unknown) => give_up_on(entry),
            Some(ReadCode::Garbage) => return true,
            None => {}
        }
        false
    });
    if let Some(index) = garbage {
        raw.cut_interpreted(index, WalkEnd::InterpreterInTransition);
    }
}

fn give_frames(raw: &mut RawSample, walked: Option<RawSample>) {
    let before = raw.native().len();
    let Some(walked) = walked.filter(|walked| walked.native().len() >= before) else {
        raw.header.native_outcome = WalkEnd::CopyExhausted as u32;
        return;
    };
    raw.extend_native(bytemuck::cast_slice(&walked.native()[before..]));
    let is_stuck =
        walked.native().len() == before && walked.header.native_outcome == WalkEnd::NeedsTable as u32;
    raw.header.native_outcome =
        if is_stuck { WalkEnd::CopyExhausted as u32 } else { walked.header.native_outcome };
    raw.header.registers = walked.header.registers;
}
