//! Gathers dispatches and copies, and submits many at a time.

use std::num::NonZeroU64;
use std::ops::Range;

use sparsefuse_core::Result;
use sparsefuse_shaders::{Constant, Shader};

use crate::capabilities::{BINDING_ALIGNMENT, PARAMS_BYTES};
use crate::device::{Gpu, lock};

/// Each dispatch has this much of one uniform buffer for its `Params`.
const PARAMS_WORDS: usize = BINDING_ALIGNMENT / 4;
/// An idle device is handed work early. Later batches grow with the work that it may have to go on
/// with: each submit leaves it idle briefly, but so does a batch that the host is still gathering.
const FIRST_BATCH: usize = 8;
const LARGEST_BATCH: usize = 128;
/// The workgroup size of shaders that give each thread its own item.
pub(crate) const ITEM_THREADS: usize = 256;

/// Part of a buffer, from a multiple of [`BINDING_ALIGNMENT`].
#[derive(Clone, Copy)]
pub(crate) struct Window<'a> {
    buffer: &'a wgpu::Buffer,
    start: usize,
    len: usize,
}

impl<'a> Window<'a> {
    /// The least window that holds `bytes`, and how far into it they start.
    pub(crate) fn around(buffer: &'a wgpu::Buffer, bytes: Range<usize>) -> (Self, usize) {
        let lead = bytes.start % BINDING_ALIGNMENT;
        let start = bytes.start - lead;
        (Self { buffer, start, len: bytes.end.next_multiple_of(4) - start }, lead)
    }

    /// `items` of `size` bytes each. The first must be aligned for a binding.
    pub(crate) fn of(buffer: &'a wgpu::Buffer, size: usize, items: Range<usize>) -> Self {
        Self::around(buffer, items.start * size..items.end * size).0
    }
}

pub(crate) struct Binding<'a> {
    pub(crate) slot: u32,
    pub(crate) written: bool,
    window: Option<Window<'a>>,
}

/// A shader and its bindings.
pub(crate) struct Dispatch<'a> {
    gpu: &'a Gpu,
    pub(crate) shader: Shader,
    pub(crate) constants: Vec<Constant>,
    pub(crate) bindings: Vec<Binding<'a>>,
    work: usize,
}

impl<'a> Dispatch<'a> {
    pub(crate) fn with(mut self, name: &'static str, value: impl TryInto<u32>) -> Self {
        self.constants.push((name, value.try_into().unwrap_or(u32::MAX)));
        self
    }

    /// With no window, or an empty one, the shader must not read the binding.
    pub(crate) fn read(mut self, slot: u32, window: impl Into<Option<Window<'a>>>) -> Self {
        let window = window.into().filter(|window| window.len > 0);
        self.bindings.push(Binding { slot, written: false, window });
        self
    }

    pub(crate) fn write(mut self, slot: u32, window: Window<'a>) -> Self {
        self.bindings.push(Binding { slot, written: true, window: Some(window) });
        self
    }

    /// The cost in multiply-adds, where that could be large. It bounds a submit's running time.
    pub(crate) fn costing(mut self, work: usize) -> Self {
        self.work = work;
        self
    }

    /// Queues one thread for each of `items`.
    pub(crate) fn run_items(self, items: usize, params: &[u32]) -> Result<()> {
        self.with("THREADS", ITEM_THREADS).run(items.div_ceil(ITEM_THREADS), params)
    }

    /// Queues `groups` workgroups. `params` are the words of the shader's `Params` after `groups`.
    pub(crate) fn run(self, groups: usize, params: &[u32]) -> Result<()> {
        if groups == 0 {
            return Ok(());
        }
        let gpu = self.gpu;
        let pipeline = gpu.pipelines.get(gpu, &self)?;
        let mut commands = lock(&gpu.commands);
        let uniforms = commands.uniforms(gpu)?;
        let entry = |binding, Window { buffer, start, len }| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                buffer,
                offset: start as u64,
                size: NonZeroU64::new(len as u64),
            }),
        };
        let first = commands.params.len();
        let own_params = Window::of(&uniforms, 4, first..first + PARAMS_WORDS);
        let storage =
            self.bindings.iter().map(|it| entry(it.slot, it.window.unwrap_or(own_params)));
        let entries: Vec<_> = storage.chain([entry(0, own_params)]).collect();
        let descriptor = wgpu::BindGroupDescriptor {
            label: Some(self.shader.path()),
            layout: &pipeline.layout,
            entries: &entries,
        };
        let bindings = gpu.guard(|| gpu.device.create_bind_group(&descriptor))?;

        let height = groups.div_ceil(gpu.can.groups_per_dimension);
        let grid = [groups.div_ceil(height) as u32, height as u32];
        commands.params.push(groups as u32);
        commands.params.extend(params);
        commands.params.resize(first + PARAMS_WORDS, 0);
        commands.list.push(Command::Dispatch { pipeline: pipeline.pipeline, bindings, grid });
        commands.work = commands.work.saturating_add(self.work);
        let batch = (FIRST_BATCH + commands.backlog / 2).min(LARGEST_BATCH);
        if commands.params.len() >= batch * PARAMS_WORDS || commands.work >= gpu.can.dispatch_work {
            commands.submit(gpu)?;
        }
        Ok(())
    }
}

enum Command {
    Dispatch { pipeline: wgpu::ComputePipeline, bindings: wgpu::BindGroup, grid: [u32; 2] },
    Clear(wgpu::Buffer),
    Copy { source: wgpu::Buffer, bytes: Range<u64>, target: wgpu::Buffer, start: u64 },
}

#[derive(Default)]
pub(crate) struct Commands {
    pub(crate) batches_calls: bool,
    list: Vec<Command>,
    params: Vec<u32>,
    uniforms: Option<wgpu::Buffer>,
    work: usize,
    /// Whether the queue holds writes that only a submit starts.
    has_writes: bool,
    /// The commands submitted since the last wait.
    backlog: usize,
}

impl Commands {
    pub(crate) fn note_idle(&mut self) {
        self.backlog = 0;
    }

    /// One buffer serves every submit, since the queue orders each write after the submit before.
    /// It also stands in for bindings that a shader does not read.
    fn uniforms(&mut self, gpu: &Gpu) -> Result<wgpu::Buffer> {
        if let Some(uniforms) = &self.uniforms {
            return Ok(uniforms.clone());
        }
        use wgpu::BufferUsages as Usages;
        let descriptor = wgpu::BufferDescriptor {
            label: Some("params"),
            size: (LARGEST_BATCH * PARAMS_WORDS * 4) as u64,
            usage: Usages::UNIFORM | Usages::STORAGE | Usages::COPY_DST,
            mapped_at_creation: false,
        };
        let created = gpu.guard(|| gpu.device.create_buffer(&descriptor))?;
        Ok(self.uniforms.insert(created).clone())
    }

    fn submit(&mut self, gpu: &Gpu) -> Result<()> {
        if self.list.is_empty() && !self.has_writes {
            return Ok(());
        }
        let submitted = gpu.guard(|| {
            let copies_params = !gpu.can.immediates && !self.params.is_empty();
            if let Some(uniforms) = self.uniforms.as_ref().filter(|_| copies_params) {
                gpu.queue.write_buffer(uniforms, 0, bytemuck::cast_slice(&self.params));
            }
            gpu.queue.submit([encode(gpu, &self.list, &self.params)]);
        });
        self.backlog = self.backlog.saturating_add(self.list.len());
        self.list.clear();
        self.params.clear();
        (self.work, self.has_writes) = (0, false);
        submitted
    }
}

fn encode(gpu: &Gpu, list: &[Command], params: &[u32]) -> wgpu::CommandBuffer {
    let mut immediates = params.chunks(PARAMS_WORDS).filter(|_| gpu.can.immediates);
    let mut encoder = gpu.device.create_command_encoder(&Default::default());
    let mut open_pass = None;
    for command in list {
        match command {
            Command::Dispatch { pipeline, bindings, grid } => {
                let pass = open_pass.get_or_insert_with(|| {
                    encoder.begin_compute_pass(&Default::default()).forget_lifetime()
                });
                pass.set_pipeline(pipeline);
                pass.set_bind_group(0, bindings, &[]);
                if let Some(params) = immediates.next() {
                    pass.set_immediates(0, &bytemuck::cast_slice(params)[..PARAMS_BYTES]);
                }
                pass.dispatch_workgroups(grid[0], grid[1], 1);
            }
            Command::Clear(buffer) => {
                open_pass = None;
                encoder.clear_buffer(buffer, 0, None);
            }
            Command::Copy { source, bytes, target, start } => {
                open_pass = None;
                encoder.copy_buffer_to_buffer(
                    source,
                    bytes.start,
                    target,
                    *start,
                    bytes.end - bytes.start,
                );
            }
        }
    }
    drop(open_pass);
    encoder.finish()
}

impl Gpu {
    /// Runs one public call, and submits it unless calls are batched.
    pub(crate) fn call<R>(&self, work: impl FnOnce(&Self) -> Result<R>) -> Result<R> {
        let result = work(self)?;
        let mut commands = lock(&self.commands);
        if !commands.batches_calls {
            commands.submit(self)?;
        }
        Ok(result)
    }

    pub(crate) fn dispatch(&self, shader: Shader, constants: &[Constant]) -> Dispatch<'_> {
        Dispatch { gpu: self, shader, constants: constants.to_vec(), bindings: Vec::new(), work: 0 }
    }

    pub(crate) fn clear(&self, buffer: &wgpu::Buffer) {
        lock(&self.commands).list.push(Command::Clear(buffer.clone()));
    }

    /// Queues a copy of whole words to byte `start` of `target`.
    pub(crate) fn copy(
        &self,
        source: &wgpu::Buffer,
        bytes: Range<usize>,
        target: &wgpu::Buffer,
        start: usize,
    ) {
        let bytes = bytes.start as u64..bytes.end as u64;
        let copy = Command::Copy {
            source: source.clone(),
            bytes,
            target: target.clone(),
            start: start as u64,
        };
        lock(&self.commands).list.push(copy);
    }

    /// Queues a staged write, after everything gathered so far.
    pub(crate) fn queue_write(&self, staged: wgpu::QueueWriteBufferView) -> Result<()> {
        let mut commands = lock(&self.commands);
        let earlier = if commands.list.is_empty() { Ok(()) } else { commands.submit(self) };
        commands.has_writes = true;
        self.guard(|| drop(staged)).and(earlier)
    }

    pub(crate) fn flush(&self) -> Result<()> {
        lock(&self.commands).submit(self)
    }
}
