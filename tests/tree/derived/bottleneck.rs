use mila::nn::{Linear, LinearConfig, Planner, Slot};
use mila::{Position, Result, prelude::*};

/// The settings beside `"type": "bottleneck"`.
#[config(new(width))]
pub struct BottleneckConfig {
    /// In a model, 0 is the model's width.
    #[config(inherit)]
    pub width: usize,
    /// The width between the two projections.
    #[config(default = 16, shrink = 3)]
    pub rank: usize,
}

/// `up(down(x))`: `[.., width]` gives `[.., width]`.
#[derive(Clone, Module)]
#[module(plan = Self::make_plan)]
pub struct Bottleneck {
    down: Linear,
    up: Linear,
    rank: usize,
    /// `[.., rank]`
    inner: Slot,
    inner_grad: Slot,
}

#[component]
impl Component for Bottleneck {
    type Config = BottleneckConfig;

    fn declare(config: BottleneckConfig, device: &Device) -> Result<Self> {
        Ok(Self {
            down: Linear::declare(LinearConfig::new(config.width, config.rank), device)?,
            up: Linear::declare(LinearConfig::new(config.rank, config.width), device)?,
            rank: config.rank,
            inner: Slot::default(),
            inner_grad: Slot::default(),
        })
    }
}

impl Bottleneck {
    fn make_plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        let inner = planner.child("down", &mut self.down, input)?;
        self.inner = planner.saved(inner);
        self.inner_grad = planner.backward_scratch(inner);
        planner.child("up", &mut self.up, inner)
    }
}

impl Layer for Bottleneck {
    fn forward(&mut self, x: &Tensor, y: &mut Tensor) -> Result<()> {
        let mut inner = self.inner.fresh(x.shape().with_width(self.rank))?;
        self.down.forward(x, &mut inner)?;
        self.up.forward(&inner, y)
    }

    fn backward(&mut self, x: &Tensor, y_grad: &Tensor, x_grad: Gradient) -> Result<()> {
        let inner = self.inner.kept()?;
        let mut inner_grad = self.inner_grad.fresh(inner.shape())?;
        self.up.backward(&inner, y_grad, Gradient::Overwrite(&mut inner_grad))?;
        self.down.backward(x, &inner_grad, x_grad)
    }

    fn decode_at(&mut self, x: &Tensor, y: &mut Tensor, _: &mut Position) -> Result<()> {
        self.forward(x, y)
    }
}
