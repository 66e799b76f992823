//! A program outside the workspace, for `install.sh`.

use tightfit::{Runtime, mock};
use tightfit_preload as _;

fn main() -> tightfit::Result<()> {
    let stream = Runtime::builder(mock::Device::new()).build()?.stream()?;
    println!("{:?}", stream.download(&stream.upload(&[1.0f32, 2.0, 3.0])?)?);
    Ok(())
}
