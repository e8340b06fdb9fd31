//! Timing by graph replay, which leaves out the host's cost of each launch.

use std::time::Duration;

use cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode};
use sparsefuse_core::{Device, Error, Result};

use crate::Cuda;
use crate::driver::Check;

impl Cuda {
    pub(crate) fn time_graph(
        &self,
        samples: usize,
        work: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Vec<Duration>> {
        let stream = self.stream();
        if stream.cu_stream().is_null() {
            return Err(Error::Unsupported(
                "timing on the default stream, which cannot be captured".into(),
            ));
        }
        work()?;
        self.synchronize()?;

        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).check()?;
        let marked = self.call().map(|mut call| call.state.workspaces.passing_capture = true);
        let queued = marked.and_then(|()| work());
        // From here on, the lock keeps other threads from moving the workspace under the graph.
        let call = self.call();
        let graph = stream.end_capture(CUgraphInstantiate_flags(0));
        let mut call = call?;
        call.state.workspaces.passing_capture = false;
        queued?;
        let graph =
            graph.check()?.ok_or_else(|| Error::Device("the capture made no graph".into()))?;

        // With a replay always queued ahead, the device never waits for the host between two marks.
        let replay = |_| {
            graph
                .launch()
                .and_then(|()| stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT)))
                .check()
        };
        let marks = (0..=samples).map(replay).collect::<Result<Vec<_>>>()?;
        self.synchronize()?;
        let elapsed = marks.windows(2).map(|pair| pair[0].elapsed_ms(&pair[1]).check());
        elapsed.map(|ms| Ok(Duration::from_secs_f64(f64::from(ms?.max(0.0)) / 1e3))).collect()
    }
}
