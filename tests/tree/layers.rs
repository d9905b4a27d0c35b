//! The small layers and the losses, against their definitions in f64.

use mila::Isa;

use crate::*;

fn noise(shape: impl Into<Shape>, seed: u64, scale: f64, device: &Device) -> Result<Tensor> {
    Tensor::from_fn(shape, DType::F32, device, |i| scale * Random::new(seed).normal(i as u64))
}

fn devices() -> Vec<Device> {
    let cpus = Isa::available().into_iter().map(|isa| CpuOptions::default().isa(isa).open().unwrap());
    cpus.chain([mila::default_device().unwrap()]).collect()
}

fn assert_close(got: &Tensor, want: &[f64], what: &str) {
    let got = got.to_vec::<f64>().unwrap();
    assert_eq!(got.len(), want.len(), "{what}");
    for (got, want) in got.iter().zip(want) {
        assert!(got == want || (got - want).abs() <= 2e-5 * want.abs().max(1.0), "{what}: {got}, not {want}");
    }
}

fn log_softmax(row: &[f64]) -> Vec<f64> {
    let log_sum = row.iter().map(|x| x.exp()).sum::<f64>().ln();
    row.iter().map(|x| x - log_sum).collect()
}

/// The output's row for an input's row, and the input's gradient for the output's.
type Definition = (fn(&[f64]) -> Vec<f64>, fn(&[f64], &[f64]) -> Vec<f64>);

const SOFTMAX: Definition = (
    |x| log_softmax(x).into_iter().map(f64::exp).collect(),
    |p, g| {
        (0..p.len()).map(|i| (0..p.len()).map(|j| g[j] * p[j] * (f64::from(i == j) - p[i])).sum()).collect()
    },
);
const LOG_SOFTMAX: Definition =
    (log_softmax, |y, g| (0..y.len()).map(|i| g[i] - y[i].exp() * g.iter().sum::<f64>()).collect());
const SIGMOID: Definition = (
    |x| x.iter().map(|x| 1.0 / (1.0 + (-x).exp())).collect(),
    |y, g| y.iter().zip(g).map(|(y, g)| g * y * (1.0 - y)).collect(),
);
const TANH: Definition = (
    |x| x.iter().map(|x| x.tanh()).collect(),
    |y, g| y.iter().zip(g).map(|(y, g)| g * (1.0 - y * y)).collect(),
);
const IDENTITY: Definition = (<[f64]>::to_vec, |_, g| g.to_vec());

#[test]
fn functions_follow_their_definitions() -> Result<()> {
    for device in devices() {
        let table: [(Box<dyn Layer>, Definition); 6] = [
            (Box::new(Softmax::new(&device)), SOFTMAX),
            (Box::new(LogSoftmax::new(&device)), LOG_SOFTMAX),
            (Box::new(Sigmoid::new(&device)), SIGMOID),
            (Box::new(Tanh::new(&device)), TANH),
            (Box::new(Identity::new(&device)), IDENTITY),
            (Box::new(Flatten::new(FlattenConfig::default(), &device)?), IDENTITY),
        ];
        for (mut layer, (forward, backward)) in table {
            // At a scale of 60, `exp` would overflow in f32.
            for (shape, scale) in [([2, 3, 1], 1.0), ([3, 5, 37], 60.0), ([7, 19, 67], 2.0)] {
                let mut output = layer.build(shape)?.new_output()?;
                let input = noise(shape, 1, scale, &device)?;
                let grad = noise(output.shape(), 2, 1.0, &device)?;
                let mut input_grad = Tensor::from_fn(shape, DType::F32, &device, |_| f64::NAN)?;
                layer.forward(&input, &mut output)?;
                layer.backward(&input, &grad, Gradient::Overwrite(&mut input_grad))?;

                let want: Vec<f64> = input.to_vec()?.chunks(shape[2]).flat_map(forward).collect();
                assert_close(&output, &want, layer.kind());
                let grad = grad.to_vec()?;
                let rows = want.chunks(shape[2]).zip(grad.chunks(shape[2]));
                assert_close(
                    &input_grad,
                    &rows.flat_map(|(y, g)| backward(y, g)).collect::<Vec<_>>(),
                    layer.kind(),
                );
            }
        }
    }
    Ok(())
}

#[test]
fn a_masked_logit_has_no_probability() -> Result<()> {
    let device = device();
    let never = f64::NEG_INFINITY;
    let input = Tensor::from_fn([1, 3], DType::F32, &device, |i| [4.0, never, 4.0][i])?;
    let half = 0.5f64;
    let mut output = input.clone();
    let table: [(Box<dyn Layer>, _); 2] = [
        (Box::new(Softmax::new(&device)), [half, 0.0, half]),
        (Box::new(LogSoftmax::new(&device)), [half.ln(), never, half.ln()]),
    ];
    for (mut layer, want) in table {
        layer.build([1, 3])?;
        layer.forward(&input, &mut output)?;
        assert_close(&output, &want, layer.kind());
    }
    Ok(())
}

#[test]
fn flatten_joins_the_last_dimensions() -> Result<()> {
    let flatten = |from| Flatten::new(FlattenConfig::new(from), &device())?.build([2, 3, 5, 7]);
    for (from, want) in [(0, &[210][..]), (1, &[2, 105]), (2, &[2, 3, 35]), (3, &[2, 3, 5, 7])] {
        assert_eq!(*flatten(from)?.output, *want);
    }
    assert!(refusal(flatten(4)).contains("no dimension 4"));
    Ok(())
}

fn check_loss(loss: &mut dyn Loss, input: &Tensor, targets: &Tensor, mean: f64, grad: &[f64]) -> Result<()> {
    let mut output = loss.build(Build::training([500, 37]).poisoned())?.new_output()?;
    let mut input_grad = input.clone();
    loss.forward(input, targets, &mut output)?;
    assert_close(&output, &[mean], loss.kind());
    loss.backward(input, targets, Gradient::Overwrite(&mut input_grad))?;
    input_grad.scale(1000.0)?;
    assert_close(&input_grad, &grad.iter().map(|grad| 1000.0 * grad).collect::<Vec<_>>(), loss.kind());
    Ok(())
}

#[test]
fn losses_follow_their_definitions() -> Result<()> {
    for device in devices() {
        let input = noise([3, 101, 37], 1, 30.0, &device)?;
        let wanted = noise([3, 101, 37], 2, 1.0, &device)?;
        let values = input.to_vec::<f64>()?;
        let errors: Vec<f64> = values.iter().zip(wanted.to_vec::<f64>()?).map(|(x, y)| x - y).collect();
        let count = errors.len() as f64;
        let mean = errors.iter().map(|error| error * error / count).sum();
        let grad: Vec<f64> = errors.iter().map(|error| 2.0 * error / count).collect();
        check_loss(&mut MseLoss::new(&device), &input, &wanted, mean, &grad)?;

        for classes in [(0..303).map(|row| row % 38 - 1).collect(), vec![-1; 303]] {
            let share = 1.0 / classes.iter().filter(|&&class| class >= 0).count() as f64;
            let mut mean = 0.0;
            let mut grad = vec![0.0; values.len()];
            for (row, &class) in classes.iter().enumerate().filter(|(_, class)| **class >= 0) {
                let logs = log_softmax(&values[37 * row..][..37]);
                mean -= share * logs[class as usize];
                for i in 0..37 {
                    grad[37 * row + i] = share * (logs[i].exp() - f64::from(i as i32 == class));
                }
            }
            let targets = Tensor::from_slice(&classes, [3, 101], &device)?;
            check_loss(&mut CrossEntropyLoss::new(&device), &input, &targets, mean, &grad)?;
        }
    }
    Ok(())
}

#[test]
fn losses_refuse_targets_that_do_not_fit() -> Result<()> {
    let device = device();
    let input = noise([2, 3], 1, 1.0, &device)?;
    let classes = Tensor::from_slice(&[0, 3], [2], &device)?;
    let table: [(Box<dyn Loss>, _, _); 4] = [
        (Box::new(MseLoss::new(&device)), noise([3, 2], 1, 1.0, &device)?, "needs targets of f32 [2, 3]"),
        (Box::new(MseLoss::new(&device)), classes.clone(), "needs targets of f32 [2, 3]"),
        (Box::new(CrossEntropyLoss::new(&device)), input.clone(), "needs targets of i32 [2]"),
        (Box::new(CrossEntropyLoss::new(&device)), classes, "target id 3 is out of range"),
    ];
    for (mut loss, targets, cause) in table {
        let mut output = loss.build([2, 3])?.new_output()?;
        assert!(refusal(loss.forward(&input, &targets, &mut output)).contains(cause), "{cause}");
        assert!(refusal(loss.backward(&input, &targets, Gradient::Add(&mut input.clone()))).contains(cause));
    }
    Ok(())
}

#[test]
fn the_padding_id_gets_no_gradient_from_its_look_ups() -> Result<()> {
    let device = device();
    let mut config = EmbeddingConfig::new(3, 2);
    config.padding = Some(1);
    let mut embedding = Embedding::new(config.clone(), &device)?;
    embedding.build([1, 4])?;
    let grad = Tensor::from_fn([1, 4, 2], DType::F32, &device, |i| i as f64 + 1.0)?;
    embedding.backward(&Tensor::from_slice(&[2, 1, 0, 2], [1, 4], &device)?, &grad)?;
    assert_close(
        &embedding.get_parameter("weight")?.grad().unwrap(),
        &[5., 6., 0., 0., 8., 10.],
        "the table",
    );
    config.padding = Some(3);
    assert!(refusal(Embedding::new(config, &device)).contains("`padding`"));
    Ok(())
}
