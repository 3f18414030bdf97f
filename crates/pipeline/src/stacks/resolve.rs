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

/// Each list runs from the root.
#[derive(Default)]
pub(super) struct LastStack {
    /// The sites' epoch, the address space and the program. A place has the same site while none has changed.
    context: (u64, Option<Rc<AddressSpace>>, ProgramId),
    end: Option<WalkEnd>,
    places: Vec<Place>,
    /// A marker if there is one, a site for each place, and then the kernel's.
    pub(super) sites: Vec<Rc<Site>>,
}

/// From the root.
pub(super) fn kernel_sites(sample: &Sample, sites: &mut Sites) -> impl Iterator<Item = Rc<Site>> {
    let (is_waiting, now_ns) = (sample.raw.wait.is_some(), sample.received_ns);
    sample.raw.kernel().iter().enumerate().rev().filter_map(move |(index, address)| {
        // All but the first are return addresses.
        let address = address.wrapping_sub(u64::from(index > 0));
        let location = Location::Kernel { address, is_waiting };
        let is_ours = is_waiting && index < OWN_FRAMES && is_loaded_kernel_code(address);
        (!is_ours).then(|| {
            sites.get(location, now_ns).unwrap_or_else(|| sites.add(location, Origin::Kernel, None, now_ns))
        })
    })
}

impl LastStack {
    pub(super) fn clear(&mut self) {
        self.context.1 = None;
        self.sites.clear();
    }

    /// `frames` run from the leaf.
    pub(super) fn replace(
        &mut self,
        frames: &[WalkedFrame],
        end: WalkEnd,
        resolver: &Resolver,
        (sites, codes): (&mut Sites, &mut CodeCatalog),
    ) {
        let (epoch, space, program) = &self.context;
        let is_same_space = space.as_ref().is_some_and(|space| Rc::ptr_eq(space, resolver.space));
        if !is_same_space
            || (*epoch, *program, self.end) != (sites.epoch, resolver.sample.program.id, Some(end))
        {
            (self.context, self.end) =
                ((sites.epoch, Some(resolver.space.clone()), resolver.sample.program.id), Some(end));
            self.places.clear();
            self.sites.clear();
            self.sites.extend((end != WalkEnd::Root).then(|| sites.marker(end)));
        }
        let shared =
            self.places.iter().zip(frames.iter().rev()).take_while(|(old, new)| **old == new.place).count();
        self.places.truncate(shared);
        self.sites.truncate(shared + usize::from(end != WalkEnd::Root));
        for frame in frames.iter().rev().skip(shared) {
            self.places.push(frame.place);
            self.sites.push(resolver.site(frame.place, sites, codes));
        }
    }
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
        let mut site = |location, origin: &dyn Fn() -> Origin| {
            sites.get(location, now_ns).unwrap_or_else(|| {
                let code = if let Location::Code(_, code, _) = location {
                    Some(codes.get(code, now_ns))
                } else {
                    None
                };
                sites.add(location, origin(), code, now_ns)
            })
        };
        let address = match (place, self.interpreter, self.vm) {
            (Place::Code(code, instruction), Some(interpreter), _) => {
                let location = Location::Code(interpreter.instance.runtime, code, instruction);
                return site(location, &|| Origin::Code(interpreter.clone()));
            }
            (Place::Vm(frame), _, Some(vm)) => {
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
        match region.and_then(|region| region.file.as_ref()).filter(|file| file.is_opening()) {
            Some(file) => sites.unopened(file),
            None => site(Location::Generated(program.id, address), &|| Origin::Generated(program.clone())),
        }
    }
}
