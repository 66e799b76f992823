//! Blocks that grow in place.

use tightfit::{Buffer, Lease};

use crate::status::{Out, Status, answer, give_up, given, report};
use crate::tags::on;

#[unsafe(no_mangle)]
extern "C" fn tightfit_growable_create(
    stream: Option<&Lease>,
    max_bytes: usize,
    growable: Out<'_, Box<Buffer<u8>>>,
) -> Status {
    answer("growable", growable, || {
        on(given("stream", stream)?, |s| s.growable(max_bytes)).map(Box::new)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_growable_resize(growable: Option<&mut Buffer<u8>>, bytes: usize) -> Status {
    report(|| given("growable", growable)?.resize(bytes))
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_growable_use(
    growable: Option<&Buffer<u8>>,
    stream: Option<&Lease>,
    block: Out<'_, usize>,
) -> Status {
    // As a read, even if the caller writes: a shrink then waits for every stream that asked.
    answer("block", block, || {
        Ok(given("growable", growable)?.address_for_read(given("stream", stream)?)? as usize)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_growable_destroy(growable: Option<Box<Buffer<u8>>>) {
    give_up(growable, |_| Ok(()));
}
