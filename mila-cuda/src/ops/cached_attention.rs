//! Attention to the paged KV cache: flash attention for prompts, and for decoding a kernel that splits each query's
//! keys among several warps, as flash-decoding does.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use mila_core::backend::{CacheView, PAGE, Workspace};
use mila_core::ops::AttentionSpec;
use mila_core::{DType, Mode, Slot, Tensor};

use super::attention::AttentionShape;
use super::flash::FlashPrefill;
use super::fusion::Fusable;
use super::{Runs, step_rows};
use crate::gpu::{Gpu, Stored, fresh};
use crate::kernel::{Grid, In, Out, WARP, kernels};
use crate::self_check::Fast;

const _: () = assert!(PAGE == 64, "cache.cuh has the same constant");
const MOST_SPLITS: usize = 32;
/// A sequence with fewer rows in a step would not fill one tensor-core tile, and gains more from splitting its keys.
const FLASH_ROWS: usize = 16;

kernels! {
    struct Kernels in "decode.cu" {
        cache_append(In, Cache, AttentionShape);
        attention_decode(In, Cache, Prologue, Out, Splits, AttentionShape);
    }
}

/// The paged KV cache of one layer: `Cache` of cache.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Cache {
    pool: Stored,
    positions: In,
    sequences: In,
    table: In,
    table_width: usize,
}

/// `Prologue` of decode.cu.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Prologue {
    revolutions: In,
    appends: usize,
}

/// `Splits` of decode.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Splits {
    partials: Out,
    arrivals: Out,
    count: usize,
}

struct Loaded {
    kernels: Kernels,
    flash: Option<FlashPrefill>,
    /// Whether decoding may split keys, and take over RoPE and the append.
    splits: bool,
}

impl Loaded {
    fn new(gpu: &Gpu, spec: &AttentionSpec) -> Result<Self> {
        Ok(Self {
            kernels: Kernels::load(gpu, gpu.variant(Fast::SplitDecode, &[spec.head_size])?)?,
            flash: FlashPrefill::if_possible(gpu, spec)?,
            splits: gpu.trusts(Fast::SplitDecode)?,
        })
    }
}

pub struct CachedAttention {
    /// A build for training seldom decodes, so it loads these when it first does.
    loaded: Option<Loaded>,
    /// The warps that keep the GPU busy. A step with fewer queries splits their keys.
    busy: usize,
    /// `[queries * splits, head size + 4]`: each split's largest score, sum of weights and weighted values.
    partials: Slot,
    /// A zero for each query that is split, with which its warps count their arrivals.
    arrivals: Tensor,
}

impl CachedAttention {
    pub fn new(gpu: &Gpu, spec: &AttentionSpec, queries: usize, workspace: &mut Workspace) -> Result<Self> {
        let busy = 32 * gpu.context.properties.multiprocessors;
        Ok(Self {
            loaded: (workspace.mode() == Mode::Evaluation).then(|| Loaded::new(gpu, spec)).transpose()?,
            busy,
            partials: workspace
                .scratch(DType::F32, [busy.min(queries.saturating_mul(MOST_SPLITS)), spec.head_size + 4]),
            arrivals: workspace.table(DType::I32, [queries.min(busy / 2)], |_| 0.0)?,
        })
    }

    pub fn run(
        &mut self,
        gpu: &Gpu,
        spec: &AttentionSpec,
        qkv: &Tensor,
        view: CacheView<'_>,
        output: &mut Tensor,
    ) -> Result<()> {
        let loaded = match &mut self.loaded {
            Some(loaded) => loaded,
            unloaded => unloaded.insert(Loaded::new(gpu, spec)?),
        };
        let shape = AttentionShape::new(gpu, spec, qkv.shape(), None)?;
        let rows = shape.rows();
        let turn = gpu.turn()?;
        let qkv = gpu.read(qkv, rows * spec.qkv_width())?;
        let output = gpu.write(output, rows * spec.query_width())?;
        let token = 2 * spec.key_width();
        let pages = view.pool.shape().rows();
        // The kernels write to the pool, so it must not be a shared snapshot.
        view.pool.output_address()?;
        let cache = Cache {
            pool: gpu.stored(&*view.pool, pages * PAGE * token)?,
            positions: step_rows(gpu, view.positions, rows)?,
            sequences: step_rows(gpu, view.sequences, rows)?,
            table: gpu.read_as(DType::I32, view.table, view.table.shape().elements())?,
            table_width: view.table.shape().width(),
        };

        let mut prologue = Prologue::default();
        if loaded.splits && view.longest == 1 {
            let revolutions = turn.take_offer(|work| {
                let Fusable::Rope(rope) = work else { return None };
                let is_own = In::from(rope.qkv) == qkv && rope.positions == cache.positions;
                let is_whole = rope.heads == spec.heads + spec.kv_heads && 2 * rope.pairs == spec.head_size;
                (is_own && is_whole).then_some(rope.revolutions)
            });
            prologue = Prologue { revolutions: revolutions.unwrap_or_default(), appends: 1 };
        } else {
            let grid = Grid::threads(rows * token / loaded.kernels.lanes);
            loaded.kernels.cache_append.launch(&turn, grid, (qkv, cache, shape))?;
        }
        if let Some(flash) = loaded.flash.as_ref().filter(|_| view.longest >= FLASH_ROWS) {
            let count = view.starts.shape().elements() - 1;
            let runs = Runs { starts: gpu.read_as(DType::I32, view.starts, count + 1)?, count };
            return flash.run(&turn, qkv, cache, runs, output, shape);
        }

        let queries = rows * spec.heads;
        let mut splits =
            Splits { partials: Out::default(), arrivals: Out(self.arrivals.address()), count: 1 };
        if loaded.splits {
            splits.count = (self.busy / queries).min(cache.table_width * PAGE / WARP).clamp(1, MOST_SPLITS);
        }
        if splits.count > 1 {
            splits.partials = fresh(&self.partials, queries * splits.count * (spec.head_size + 4))?;
        }
        let arguments = (qkv, cache, prologue, output, splits, shape);
        loaded.kernels.attention_decode.launch(&turn, shape.warps(queries * splits.count), arguments)
    }
}
