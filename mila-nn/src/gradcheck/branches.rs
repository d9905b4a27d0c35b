//! A layer that exists to check gradients through `ModuleList` and `ModuleDict`.

use anyhow::Result;
use mila_core::{Device, Gradient, Position, Shape, Slot, Tensor};

use crate::{Component, Layer, Linear, LinearConfig, Module, ModuleDict, ModuleList, Planner, Tanh, Visitor};

/// The sum of layers that all take the same input and keep its shape.
#[derive(Clone)]
pub(super) struct Branches {
    list: ModuleList<Linear>,
    dict: ModuleDict,
    /// One branch's output, of the input's shape.
    part: Slot,
}

impl Branches {
    pub fn new(width: usize, device: &Device) -> Result<Self> {
        let linear = || Linear::declare(LinearConfig::new(width, width), device);
        let list: ModuleList<Linear> = [linear()?, linear()?].into_iter().collect();
        let mut dict: ModuleDict = ModuleDict::new();
        dict.insert("tanh", Box::new(Tanh::new(device)))?;
        dict.insert("own", Box::new(linear()?))?;
        dict.insert("shared", Box::new(list[0].clone()))?;
        Ok(Self { list, dict, part: Slot::default() })
    }

    fn layers(&mut self) -> impl Iterator<Item = &mut dyn Layer> {
        let named = self.dict.iter_mut().map(|(_, layer)| &mut **layer as &mut dyn Layer);
        self.list.iter_mut().map(|layer| layer as &mut dyn Layer).chain(named)
    }
}

impl Module for Branches {
    fn kind(&self) -> &'static str {
        "module_list, module_dict"
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        visitor.child("list", &self.list);
        visitor.child("dict", &self.dict);
    }

    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        self.part = planner.scratch(input);
        for layer in self.layers() {
            planner.child("branch", layer, input)?;
        }
        Ok(input)
    }
}

impl Layer for Branches {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        let mut part = self.part.fresh(input.shape())?;
        let output = Gradient::Overwrite(output).accumulator(input.shape())?;
        for layer in self.layers() {
            layer.forward(input, &mut part)?;
            output.add_scaled(&part, 1.0)?;
        }
        Ok(())
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        let total = input_grad.accumulator(input.shape())?;
        for layer in self.layers() {
            layer.backward(input, output_grad, Gradient::Add(total))?;
        }
        Ok(())
    }

    fn decode_at(&mut self, input: &Tensor, output: &mut Tensor, _: &mut Position<'_>) -> Result<()> {
        self.forward(input, output)
    }
}
