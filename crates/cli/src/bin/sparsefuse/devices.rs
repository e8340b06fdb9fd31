//! `sparsefuse devices`.

use anyhow::Result;
use sparsefuse::{AnyDevice, Device, DeviceKind};

use crate::console;

/// Lists every kind of device, or just `chosen`, whose absence is then an error.
pub fn list(chosen: DeviceKind) -> Result<()> {
    if chosen != DeviceKind::Auto {
        return console::print(&AnyDevice::open(chosen)?.name());
    }
    let auto = AnyDevice::auto().ok();
    for kind in DeviceKind::ALL.into_iter().filter(|&kind| kind != DeviceKind::Auto) {
        console::print(&match &auto {
            Some(device) if device.kind() == kind => format!("{} [auto]", device.name()),
            _ => AnyDevice::open(kind)
                .map_or_else(|error| format!("{kind}: {error}"), |device| device.name()),
        })?;
    }
    Ok(())
}
