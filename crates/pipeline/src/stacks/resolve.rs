//! From a sample's frames to their sites.

use std::rc::Rc;

use profiler_common::arch::is_loaded_kernel_code;
use profiler_common::walk::WalkEnd;
use profiler_model::ProgramId;
use profiler_model::runtime::{Place, WalkedFrame};

use super::sample::Sample;
use crate::code::CodeCatalog;
use crate::processes::{AddressSpace, Attachment, Region};
use crate::sites::{Location, Origin, Site, Sites};

/// A wait's first kernel frames are those of our own program, where they lie in loaded code.
const OWN_FRAMES: usize = 3;

/// The site that was last at each depth of a thread's stack, from the root. Most are there again in the next sample,
/// even if the stack was shallower in between.
#[derive(Default)]
pub(super) struct LastStack {
    /// The sites' epoch, the address space and the program. A place has the same site while none has changed.
    context: (u64, Option<Rc<AddressSpace>>, ProgramId),
    /// `None` for a marker, and for the kernel's frames.
    places: Vec<Option<Place>>,
    sites: Vec<Rc<Site>>,
}

impl LastStack {
    pub(super) fn clear(&mut self) {
        self.context.1 = None;
        self.places.clear();
        self.sites.clear();
    }

    fn set(&mut self, depth: usize, place: Option<Place>, site: Rc<Site>) {
        if depth < self.sites.len() {
            (self.places[depth], self.sites[depth]) = (place, site);
        } else {
            self.places.push(place);
            self.sites.push(site);
        }
    }

    /// From the root: a marker unless the stack is whole, a site for each of `frames`, which run from the leaf, and then
    /// the kernel's.
    pub(super) fn resolve(
        &mut self,
        frames: &[WalkedFrame],
        end: WalkEnd,
        resolver: &Resolver,
        (sites, codes): (&mut Sites, &mut CodeCatalog),
    ) -> &[Rc<Site>] {
        let ((epoch, space, program), sample) = (&self.context, resolver.sample);
        let is_same_space = space.as_ref().is_some_and(|space| Rc::ptr_eq(space, resolver.space));
        if !is_same_space || (*epoch, *program) != (sites.epoch, sample.program.id) {
            self.clear();
            self.context = (sites.epoch, Some(resolver.space.clone()), sample.program.id);
        }
        let mut depth = usize::from(end != WalkEnd::Root);
        if end != WalkEnd::Root {
            self.set(0, None, sites.marker(end));
        }
        let mut rest = frames;
        loop {
            let same = rest
                .iter()
                .rev()
                .zip(&self.places[depth..])
                .take_while(|(frame, place)| is_same(frame.place, place))
                .count();
            let Some((frame, callees)) = rest[..rest.len() - same].split_last() else { break depth += same };
            self.set(depth + same, Some(frame.place), resolver.site(frame.place, sites, codes));
            (rest, depth) = (callees, depth + same + 1);
        }
        let (is_waiting, now_ns) = (sample.raw.wait.is_some(), sample.received_ns);
        for (index, address) in sample.raw.kernel().iter().enumerate().rev() {
            // All but the first are return addresses.
            let address = address.wrapping_sub(u64::from(index > 0));
            if !(is_waiting && index < OWN_FRAMES && is_loaded_kernel_code(address)) {
                let location = Location::Kernel { address, is_waiting };
                self.set(
                    depth,
                    None,
                    sites
                        .get(location, now_ns)
                        .unwrap_or_else(|| sites.add(location, Origin::Kernel, None, now_ns)),
                );
                depth += 1;
            }
        }
        &self.sites[..depth]
    }
}

/// Most frames of a deep stack are of these two kinds, and the general comparison takes a jump through a table.
fn is_same(place: Place, last: &Option<Place>) -> bool {
    if let (Place::Code(code, instruction), Some(Place::Code(last_code, last_instruction))) = (place, last) {
        return (code, instruction) == (*last_code, *last_instruction);
    }
    if let (Place::Native(address), Some(Place::Native(last_address))) = (place, last) {
        return address == *last_address;
    }
    Some(place) == *last
}

/// Finds the sites of one sample's places.
pub(super) struct Resolver<'a> {
    pub(super) sample: &'a Sample,
    pub(super) space: &'a Rc<AddressSpace>,
    pub(super) vm: Option<&'a Rc<Attachment>>,
    pub(super) interpreter: Option<&'a Rc<Attachment>>,
}

impl Resolver<'_> {
    fn site(&self, place: Place, sites: &mut Sites, codes: &mut CodeCatalog) -> Rc<Site> {
        let (program, now_ns) = (&self.sample.program, self.sample.received_ns);
        if let (Place::Code(code, instruction), Some(interpreter)) = (place, self.interpreter) {
            return sites.of_code(interpreter, (code, instruction), codes, now_ns);
        }
        let mut site = |location, origin: &dyn Fn() -> Origin| {
            sites.get(location, now_ns).unwrap_or_else(|| sites.add(location, origin(), None, now_ns))
        };
        let address = match (place, self.vm) {
            (Place::Vm(frame), Some(vm)) => {
                return site(Location::Vm(program.id, frame), &|| {
                    Origin::Vm(program.clone(), vm.clone(), self.sample.thread.tid)
                });
            }
            (Place::Native(address) | Place::Evaluator(address), ..) => address,
            (Place::Code(..) | Place::Vm(_), ..) => 0,
        };
        let region = self.space.find(address);
        let binary = region
            .and_then(Region::binary)
            .filter(|binary| binary.facts.get().is_none_or(|facts| !facts.is_generated));
        if let Some((binary, region)) = binary.zip(region) {
            let evaluator = binary
                .facts
                .get()
                .filter(|_| matches!(place, Place::Evaluator(_)))
                .and_then(|facts| facts.evaluator());
            let location = evaluator
                .map_or(Location::Offset(binary.id(), region.offset_of(address)), |entry| {
                    Location::Function(binary.id(), entry)
                });
            return site(location, &|| Origin::Binary(binary.clone()));
        }
        if let Some(listed) = program.jit.borrow().find(address) {
            return sites.listed(&listed.function, now_ns);
        }
        match region.and_then(|region| region.file.as_ref()).filter(|file| file.is_opening()) {
            Some(file) => sites.unopened(file),
            None => site(Location::Generated(program.id, address), &|| Origin::Generated(program.clone())),
        }
    }
}
