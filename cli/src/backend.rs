//! Chooses and opens the device.

use tightfit::{Runtime, RuntimeBuilder, gib, mock};

use crate::failure::Failure;
use crate::verify::{self, Verifier};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Choice {
    /// CUDA if there is a GPU, and else the mock
    Auto,
    /// A simulated GPU of 80 GiB, or of the limit if that is more
    Mock,
    /// The first visible GPU
    Cuda,
}

pub enum Backend {
    Mock(mock::Device),
    #[cfg(feature = "cuda")]
    Cuda(tightfit::cuda::Device),
}

/// More than any GPU has. The mock's time goes with the pages that it maps.
pub const MAX_MOCK: u64 = gib(1024);

/// A mock of 80 GiB, or of `bytes` if that is more.
pub fn mock_for(bytes: u64) -> mock::Device {
    mock::Device::builder().capacity(bytes.clamp(gib(80), MAX_MOCK)).build()
}

impl Backend {
    /// The mock grows to hold `limit`, so that any GPU can be tried.
    pub fn open(choice: Choice, limit: Option<u64>) -> Result<Self, Failure> {
        let mock = || Self::Mock(mock_for(limit.unwrap_or(0)));
        match choice {
            Choice::Mock => Ok(mock()),
            Choice::Cuda => Self::cuda(),
            // Only the lack of a GPU is a reason to fall back: one that fails should be heard of.
            Choice::Auto => Self::cuda().or_else(|failure| match failure {
                Failure::Input(_) => Ok(mock()),
                Failure::Run(_) => Err(failure),
            }),
        }
    }

    fn cuda() -> Result<Self, Failure> {
        #[cfg(feature = "cuda")]
        return Ok(Self::Cuda(tightfit::cuda::Device::new(0)?));
        #[cfg(not(feature = "cuda"))]
        Err(Failure::Input("this tightfit was built without its `cuda` feature".into()))
    }

    pub fn is_mock(&self) -> bool {
        matches!(self, Self::Mock(_))
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Mock(_) => "mock",
            #[cfg(feature = "cuda")]
            Self::Cuda(_) => "cuda",
        }
    }

    pub fn builder(&self) -> RuntimeBuilder {
        match self {
            Self::Mock(device) => Runtime::builder(device.clone()),
            #[cfg(feature = "cuda")]
            Self::Cuda(device) => Runtime::builder(device.clone()),
        }
    }

    pub fn verifier(&self) -> Result<Box<dyn Verifier>, Failure> {
        Ok(match self {
            Self::Mock(_) => Box::new(verify::OnMock::new()),
            #[cfg(feature = "cuda")]
            Self::Cuda(device) => Box::new(verify::OnCuda::new(device)?),
        })
    }
}
