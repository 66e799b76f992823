//! The tests that run against a whole runtime, as one program. Those that need a GPU are ignored
//! unless asked for; `scripts/gpu.sh` asks.

mod alignment;
mod bindings;
mod cudarc_interop;
mod debugging;
mod explain;
mod faults;
mod framework;
mod graphs;
mod growable;
mod headroom;
mod host_pools;
mod importer;
mod jobs;
mod kinds;
mod mock_device;
mod models;
mod move_budget;
mod overflow;
mod policy;
mod pressure;
mod process;
mod queues;
mod registry;
mod rig;
mod scenarios;
mod serving;
mod shards;
mod slack;
mod sleep;
mod small_blocks;
mod soak;
mod steady_state;
mod transfers;
mod views;
mod visitors;

use tightfit::{cuda, mock};
use tightfit_conformance::suite;

suite!(conformance_mock, [memory, streams, virtual_memory, host_pages], mock::Device::new());
suite!(
    conformance_minimal_mock,
    [memory],
    mock::Device::builder()
        .granularity(256)
        .capacity(1 << 20)
        .streams(false)
        .pinned_memory(false)
        .virtual_memory(false)
        .build()
);
suite!(
    #[ignore = "needs a CUDA GPU"]
    conformance_cuda,
    [memory, streams, virtual_memory, host_pages],
    cuda::Device::new(0).unwrap()
);
