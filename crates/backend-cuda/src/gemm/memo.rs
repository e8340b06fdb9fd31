//! Recent schedules. Choosing one takes longer than a small product's launch.

use sparsefuse_core::Result;

use super::choice::choose;
use super::plan::Schedule;
use super::work::Work;
use crate::device::Facts;

const SLOTS: usize = 61;

/// One device's schedules, each in the slot that its extents hash to.
pub(crate) struct Schedules(Vec<Option<(Work, Schedule)>>);

impl Default for Schedules {
    fn default() -> Self {
        Self(vec![None; SLOTS])
    }
}

impl Schedules {
    pub(super) fn of(
        &mut self,
        work: &Work,
        facts: &Facts,
        forced: Option<&str>,
    ) -> Result<Schedule> {
        if forced.is_some() {
            return choose(work, facts, forced);
        }
        let ([m, n, k], work) = (work.extents(), work.anonymous());
        let slot = &mut self.0[(m + 7 * n + 29 * k + usize::from(work.sparse)) % SLOTS];
        match slot {
            Some((known, schedule)) if *known == work => Ok(*schedule),
            _ => Ok(slot.insert((work, choose(&work, facts, None)?)).1),
        }
    }
}
