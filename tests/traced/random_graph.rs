//! A formula of seeded random steps, which between them use every rule of autograd.

use mila::custom::{Context, Operation, Real, TensorSpec};
use mila::lazy::{LazyTensor, Window};
use mila::nn::{Init, Parameter, Trace};
use mila::{Random, Result, prelude::*};

/// The last size of the input, of every step's result and of the square `matrix`.
pub const WIDTH: usize = 6;

/// Two earlier results of `[batch, time, WIDTH]`, and the parameters.
pub struct Operands<'a> {
    a: &'a LazyTensor,
    b: &'a LazyTensor,
    vector: &'a LazyTensor,
    matrix: &'a LazyTensor,
}

type Step = fn(&Operands) -> Result<LazyTensor>;

/// `a * b` and `a + 2 b`, with a rule of its own.
struct ProductAndSum;

impl Operation<2, 2> for ProductAndSum {
    fn output_shapes(&self, inputs: [TensorSpec; 2]) -> Result<[TensorSpec; 2]> {
        Ok(inputs)
    }

    fn compute<T: Real>(
        &self,
        [a, b]: [&Tensor; 2],
        [product, sum]: [&mut Tensor; 2],
        _: Context,
    ) -> Result<()> {
        let pairs = a.as_slice::<T>()?.iter().zip(b.as_slice::<T>()?);
        for ((product, sum), (&a, &b)) in
            product.as_mut_slice()?.iter_mut().zip(sum.as_mut_slice()?).zip(pairs)
        {
            *product = a * b;
            *sum = a + b + b;
        }
        Ok(())
    }

    fn gradients(
        &self,
        [a, b]: [&LazyTensor; 2],
        [product, sum]: [&LazyTensor; 2],
    ) -> Result<[Option<LazyTensor>; 2]> {
        Ok([Some(((product * b)? + sum)?), Some(((product * a)? + (sum * 2)?)?)])
    }

    fn treats_tokens_alone(&self) -> bool {
        true
    }
}

fn positive(x: &LazyTensor) -> Result<LazyTensor> {
    x.square() + 0.5
}

/// i32 `WIDTH - 1, .., 1, 0`, with each halved so that some repeat.
fn picks(x: &LazyTensor) -> Result<LazyTensor> {
    (WIDTH as i32 - 1 - LazyTensor::arange(WIDTH, x.device())?)? / 2
}

/// The steps that treat each token alone. The first runs only on the CPU.
const WITHIN_TOKENS: &[Step] = &[
    |o| LazyTensor::apply(ProductAndSum, [o.a, o.b]).and_then(|[product, sum]| product.tanh() - sum),
    |o| o.a + o.b,
    |o| o.a - o.vector,
    |o| o.a * o.b,
    |o| o.a * o.vector,
    |o| o.vector / positive(o.a)?,
    |o| (o.a * 3)? % positive(o.vector)?,
    |o| o.a.maximum(o.b),
    |o| o.a.minimum(o.vector),
    |o| positive(o.a)?.pow(o.b.tanh()),
    |o| -o.a.abs() + o.b.cos(),
    |o| positive(o.a)?.sqrt() + positive(o.b)?.ln(),
    |o| o.a.sin().exp() * o.b.sigmoid(),
    |o| o.a.tanh().exp_m1() - o.b.square().ln_1p(),
    |o| o.a.gelu()? + o.b.softplus()?,
    |o| o.a.gt(0.1)?.where_(o.b, o.vector),
    |o| o.a.clamp(-0.7, 0.9)? + o.b.relu()?,
    |o| o.a * o.b.sum(-1)?.tanh().unsqueeze(-1)?,
    |o| o.a - o.b.mean_over(&[-1])?,
    |o| o.a.max(-1)?.unsqueeze(2)? * o.b.min(2)?.unsqueeze(-1)?.broadcast(o.a.shape())?,
    |o| o.a.softmax(-1)? + o.b.log_softmax(2)?,
    |o| o.a.matmul(o.matrix),
    |o| o.a.matmul(&o.matrix.transpose(0, 1)?.slice(1, 1..3)?)?.pad(-1, 3, 1, 0.5),
    |o| o.a.unflatten(-1, &[2, 3])?.matmul(&o.b.unflatten(-1, &[3, 2])?)?.flatten(2, 3)?.pad(2, 1, 1, 0.0),
    |o| o.matrix.matmul(&o.a.unsqueeze(-1)?)?.squeeze(-1),
    |o| o.a.unflatten(-1, &[2, 3])?.transpose(2, 3)?.flatten(2, 3)? + o.b,
    |o| LazyTensor::concatenate([&o.a.slice(-1, 2..)?, &o.b.slice(-1, 1..3)?], -1),
    |o| o.a.chunk(-1).and_then(|[left, right]| LazyTensor::concatenate([&(&left * right)?, &left], 2)),
    |o| {
        let mut patched = o.a.clone();
        patched.assign_slice(-1, 1..4, o.b.slice(-1, 3..)?)?;
        Ok(patched)
    },
    |o| o.a.index_select(-1, &picks(o.a)?),
    |o| o.a * o.b.gather(-1, &o.a.argmax(-1)?.unsqueeze(-1)?)?,
    |o| o.a.unfold(&[Window::new(3)], 0.0)?.sin().fold(&[Window::new(3)], &[WIDTH]),
];

/// The steps that mix tokens, or that depend on their positions or their number.
const ACROSS_TOKENS: &[Step] = &[
    |o| o.a - o.b.mean_over(&[1])?,
    |o| o.a + o.b.max(0)?,
    |o| o.a.softmax(1),
    |o| o.a.pad(1, 1, -1, 0.0)? + o.b,
    |o| o.a.pad(1, -1, 1, 0.0)? + o.b,
    |o| o.a.transpose(0, 1)?.reshape(o.a.shape()),
    |o| o.a.transpose(1, 2)?.reshape(o.a.shape()),
    |o| o.a.matmul(&o.b.transpose(1, 2)?)?.tanh().matmul(o.b)? / 4,
    |o| o.a + LazyTensor::arange(o.a.size(1)?, o.a.device())?.sin().unsqueeze(1)?,
    |o| o.a / o.a.size(1)? as f64,
    |o| o.a * o.b.slice(1, ..1)?,
];

#[config]
pub struct GraphConfig {
    pub seed: u64,
    /// Whether one of its steps is across tokens.
    pub mixes: bool,
    /// Whether it leaves out what runs only on the CPU.
    pub portable: bool,
}

#[derive(Clone, Module)]
pub struct RandomGraph {
    vector: Parameter,
    matrix: Parameter,
    config: GraphConfig,
}

impl RandomGraph {
    /// The graph on any lazy tensors. With a `trace`, some steps look back.
    pub fn apply(&self, [x, vector, matrix]: [&LazyTensor; 3], trace: Option<&Trace>) -> Result<LazyTensor> {
        let GraphConfig { seed, mixes, portable } = self.config;
        let mut draws = 0..;
        let mut below = |bound: usize| Random::new(seed).below(draws.next().unwrap(), bound as u64) as usize;
        let within = &WITHIN_TOKENS[usize::from(portable)..];
        // An array, as a test counts the allocations.
        let mut results = [(); 10].map(|()| x.clone());
        results[1] = (x * vector)?.sin();
        let steps = 3 + below(6);
        let across = below(steps);
        for step in 0..steps {
            // Each step takes the last result, so that all count.
            let a = &results[step + 1];
            let b = &results[below(step + 1)];
            let operands = Operands { a, b, vector, matrix };
            let result = match (below(8), trace) {
                _ if mixes && step == across => ACROSS_TOKENS[below(ACROSS_TOKENS.len())](&operands),
                (0, Some(trace)) => (trace.window(a, 3)? * matrix.slice(0, ..3)?)?.sum(2),
                (1, Some(trace)) => trace.scan(&b.sigmoid(), a),
                _ => within[below(within.len())](&operands),
            };
            results[step + 2] = result?;
        }
        &results[steps + 1] + (x * 0.1)?
    }
}

impl Formula for RandomGraph {
    type Config = GraphConfig;

    fn declare(config: GraphConfig, device: &Device) -> Result<Self> {
        let init = Init::Normal { std: 0.5 };
        let vector = Parameter::new([WIDTH], init, device);
        Ok(Self { vector, matrix: Parameter::new([WIDTH, WIDTH], init, device), config })
    }

    fn forward(&self, x: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        self.apply([x, &trace.parameter(&self.vector)?, &trace.parameter(&self.matrix)?], Some(trace))
    }
}
