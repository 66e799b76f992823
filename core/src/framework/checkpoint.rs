//! The live blocks of a private pool at one moment. A graph that is recorded after another was replayed
//! must find the pool as that other one left it.

use alloc::vec::Vec;

use super::Framework;
use crate::arena::Owner;
use crate::base::addr::Span;
use crate::base::error::Result;
use crate::handles::private::PrivatePool;
use crate::handles::stream::Stream;
use crate::pool::ExtentState;

/// It keeps neither the pool nor the blocks.
pub struct Checkpoint(Vec<(Span, Stream)>);

impl Checkpoint {
    /// In rising order.
    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        self.0.iter().map(|(block, _)| block.start)
    }
}

impl Framework {
    pub fn checkpoint(&self, pool: &PrivatePool) -> Checkpoint {
        let extents = self.runtime.extents().into_iter();
        let live =
            extents.filter(|e| e.state == ExtentState::Live && e.private_pool == Some(pool.id()));
        let blocks = live.filter_map(|extent| {
            let block = self.runtime.allocation(extent.address)?;
            let tag = self.runtime.shared.pool.record(block.address)?.tag;
            let stream = Stream { tag, ..self.runtime.adopted(block.stream)? };
            Some((Span::at(block.address, block.requested_size), stream))
        });
        Checkpoint(blocks.collect())
    }

    /// Makes all the checkpoint's blocks again, or none. Their memory must be free, so the caller first
    /// frees what is live in the pool. Their bytes are left as they are.
    #[track_caller]
    pub fn restore(&self, pool: &PrivatePool, checkpoint: &Checkpoint) -> Result<()> {
        for (made, (block, stream)) in checkpoint.0.iter().enumerate() {
            if let Err(error) = pool.allocate_at(Owner::Framework, stream, *block) {
                let free = |addr| _ = self.runtime.shared.free(addr, Owner::Framework);
                checkpoint.addresses().take(made).for_each(free);
                return Err(error);
            }
        }
        Ok(())
    }
}
