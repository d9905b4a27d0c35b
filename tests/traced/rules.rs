//! Autograd's rules against finite differences, on seeded random graphs.

use mila::lazy::LazyTensor;
use mila::nn::Traced;
use mila::{Result, gradcheck, prelude::*};

use crate::common::{
    assert_all_close, assert_close, assert_refused, cpu, every_isa, randomise, tensor, threads,
};
use crate::random_graph::{GraphConfig, RandomGraph, WIDTH};
use crate::{both_passes, values};

pub fn config(seed: u64) -> GraphConfig {
    GraphConfig::default().with_seed(seed).with_mixes(seed.is_multiple_of(2))
}

pub fn graph(config: GraphConfig, dtype: DType, device: &Device) -> Result<Traced<RandomGraph>> {
    let graph = Traced::declare(config, device)?;
    randomise(&graph, dtype);
    Ok(graph)
}

#[test]
fn traced_graphs_pass_their_gradient_checks() -> Result<()> {
    for seed in 0..400 {
        let shape = [[2, 3, WIDTH], [1, 4, WIDTH], [3, 1, WIDTH]][seed as usize % 3];
        let check = gradcheck::layer(graph(config(seed), DType::F64, &cpu())?, shape, &cpu())?;
        assert!(check.passed, "seed {seed}: {check:?}");
    }
    Ok(())
}

#[test]
fn lazy_tensors_give_the_slopes_of_their_values() -> Result<()> {
    let device = cpu();
    let shapes = [Shape::from([2, 3, WIDTH]), [WIDTH].into(), [WIDTH, WIDTH].into()];
    for seed in 0..200 {
        let graph = RandomGraph::declare(config(seed), &device)?;
        let random = |role: &str, shape: Shape| {
            LazyTensor::from(values(&format!("{seed} {role} {shape}"), shape, DType::F64, &device))
        };
        let weights = random("weights", shapes[0]);
        let total = |leaves: &[LazyTensor; 3]| (graph.apply(leaves.each_ref(), None)? * &weights)?.sum(None);
        let leaves = shapes.map(|shape| random("leaf", shape).requires_grad());
        let loss = total(&leaves)?;
        // Values that are realized on the way must not cut the graph.
        if seed % 2 == 0 {
            loss.realize()?;
        }
        for (index, gradient) in loss.gradients(leaves.each_ref())?.into_iter().enumerate() {
            let direction = random("direction", shapes[index]);
            let moved = |step: f64| {
                let mut leaves = leaves.clone();
                leaves[index] = (&leaves[index] + (&direction * step)?)?;
                total(&leaves)?.item::<f64>()
            };
            let expected = (moved(1e-6)? - moved(-1e-6)?) / 2e-6;
            let got = (gradient * &direction)?.sum(None)?.item::<f64>()?;
            assert!(
                (got - expected).abs() <= 1e-6 * expected.abs().max(1.0),
                "seed {seed}, {index}: {got}, not {expected}"
            );
        }
    }
    Ok(())
}

#[test]
fn gradients_stop_where_they_are_told_to() -> Result<()> {
    let x = LazyTensor::from(tensor(&[1.0, 2.0], [2], DType::F32, &cpu())).requires_grad();
    let unused = x.detach().requires_grad();
    let [by_x, by_unused] = (&x * x.detach())?.sum(None)?.gradients([&x, &unused])?;
    assert_close(&by_x.to_vec()?, &[1.0, 2.0], 0.0, "a detached factor");
    assert_eq!(by_unused.to_vec::<f32>()?, [0.0; 2]);
    assert_refused(x.gradients([&x]), "reduce it with `sum(None)`");
    assert_refused(x.sum(None)?.gradients([&x.detach()]), "`requires_grad`");
    Ok(())
}

#[test]
fn the_gradient_of_an_extreme_goes_to_the_first_element_that_has_it() -> Result<()> {
    let rows = [1.0, 3.0, 3.0, 1.0, 0.0, 2.0, f64::NAN, 5.0];
    let x = LazyTensor::from(tensor(&rows, [2, 4], DType::F32, &cpu())).requires_grad();
    for (extremes, expected) in [(x.max(1)?, [0, 1, 0, 0, 0, 0, 1, 0]), (x.min(1)?, [1, 0, 0, 0, 0, 0, 1, 0])]
    {
        let [gradient] = extremes.sum(None)?.gradients([&x])?;
        assert_eq!(gradient.to_vec::<f64>()?, expected.map(f64::from));
    }
    Ok(())
}

#[test]
fn a_smaller_input_gives_what_its_own_build_gives() -> Result<()> {
    for seed in 0..200 {
        let mut large = graph(config(seed), DType::F64, &cpu())?;
        // Sizes that are equal by chance must not matter. They do to a reshape that scrambles a transpose, which some
        // mixing steps are.
        let time = WIDTH + usize::from(config(seed).mixes);
        let plan = large.build(Build::training([3, time, WIDTH]).poisoned())?;
        for shape in [[2, 5, WIDTH], [1, 1, WIDTH], [3, WIDTH, WIDTH], [1, 3, WIDTH], [3, 1, WIDTH]] {
            let mut exact = graph(config(seed), DType::F64, &cpu())?;
            let own_plan = exact.build(shape)?;
            let label = format!("seed {seed} on {shape:?}");
            let got = both_passes(&mut large, &plan, shape).map_err(|error| error.context(label.clone()))?;
            assert_all_close(&got, &both_passes(&mut exact, &own_plan, shape)?, 1e-12, &label);
        }
    }
    Ok(())
}

#[test]
fn threads_change_no_bit() -> Result<()> {
    let devices = [1, 2, 5].map(threads);
    for seed in 0..40 {
        let shape = if config(seed).mixes { [50, 150, WIDTH] } else { [3, 7001, WIDTH] };
        let run = |device| {
            let mut graph = graph(config(seed), DType::F32, device)?;
            let plan = graph.build(Build::training(shape).poisoned())?;
            both_passes(&mut graph, &plan, shape)
        };
        let expected = run(&devices[0])?;
        assert!(run(&devices[1])? == expected && run(&devices[2])? == expected, "seed {seed}");
    }
    Ok(())
}

#[test]
fn every_instruction_set_gives_what_f64_gives() -> Result<()> {
    let shape = [3, 23, WIDTH];
    for seed in 0..60 {
        let run = |dtype, device: &Device| {
            let mut graph = graph(config(seed), dtype, device)?;
            let plan = graph.build(Build::training(shape).poisoned())?;
            let results = both_passes(&mut graph, &plan, shape)?;
            // A gradient may cancel to zero, so all are compared on one scale.
            anyhow::Ok(Vec::from_iter(results.into_iter().flat_map(|(_, values)| values)))
        };
        let expected = run(DType::F64, &cpu())?;
        for (isa, device) in every_isa() {
            assert_close(
                &run(DType::F32, &device)?,
                &expected,
                2e-5,
                &format!("seed {seed} on {}", isa.name()),
            );
        }
    }
    Ok(())
}
