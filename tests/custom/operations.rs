//! A user's operations: run, traced and refused.

use anyhow::{bail, ensure};
use mila::custom::*;
use mila::{DType, Result, Tensor};

use crate::common::{assert_refused, cpu, tensor};

pub struct SumAndDifference;

impl Operation<2, 2> for SumAndDifference {
    fn output_shapes(&self, [a, b]: [TensorSpec; 2]) -> Result<[TensorSpec; 2]> {
        ensure!(a == b, "{a} is not {b}");
        Ok([a, b])
    }

    fn compute<T: Real>(&self, [a, b]: [&Tensor; 2], outputs: [&mut Tensor; 2], _: Context) -> Result<()> {
        for (output, sign) in outputs.into_iter().zip([1.0, -1.0]) {
            output.add_scaled(a, 1.0)?;
            output.add_scaled(b, sign)?;
        }
        Ok(())
    }

    fn flops(&self, [a, _]: &[TensorSpec; 2]) -> Dim {
        a.elements() * 2
    }
}

/// The elements above zero, which it collects in its scratch.
pub struct Positives;

impl Operation<1, 1> for Positives {
    fn output_shapes(&self, [x]: [TensorSpec; 1]) -> Result<[TensorSpec; 1]> {
        Ok([TensorSpec::new([Dim::at_most(x.elements())], x.dtype())])
    }

    fn scratch(&self, [x]: &[TensorSpec; 1]) -> Dim {
        x.elements()
    }

    fn compute<T: Real>(&self, [x]: [&Tensor; 1], [y]: [&mut Tensor; 1], context: Context) -> Result<()> {
        ensure!(!context.on_cuda() && context.stream()?.is_none() && context.device == x.device());
        let room = context.scratch.unwrap().as_mut_slice::<T>()?;
        let positives = x.as_slice::<T>()?.iter().filter(|&&x| x > T::zero());
        let count = room.iter_mut().zip(positives).map(|(to, from)| *to = *from).count();
        y.fit([count])?;
        y.write(&room[..count])
    }
}

/// Does the wrong thing that it is told to.
struct Wrong(&'static str);

impl Operation<1, 1> for Wrong {
    fn output_shapes(&self, [x]: [TensorSpec; 1]) -> Result<[TensorSpec; 1]> {
        let [length] = x.unpack()?;
        let length = match self.0 {
            "rule panics" => panic!("no rule for {length}"),
            "negative" => length - 9,
            "symbol" => Dim::symbol("n"),
            _ => length.clone(),
        };
        Ok([TensorSpec::new([length], x.dtype())])
    }

    fn compute<T: Real>(&self, [x]: [&Tensor; 1], [y]: [&mut Tensor; 1], _: Context) -> Result<()> {
        match self.0 {
            "shrinks" => y.fit([1]),
            "panics" => y.write(&x.as_slice::<T>()?[..9]),
            // SAFETY: there is no kernel.
            "launches" => unsafe { CudaKernel::new("", "none").launch(Grid::threads(1), [y.into()]) },
            _ => bail!("it ran"),
        }
    }
}

#[test]
fn dispatch_allocates_the_outputs_and_the_scratch_in_either_float_type() -> Result<()> {
    for dtype in [DType::F32, DType::F64] {
        let [a, b] = [[1.0, 5.0, 2.0], [3.0, 1.0, 0.5]].map(|values| tensor(&values, [3], dtype, &cpu()));
        let [sum, difference] = dispatch(&SumAndDifference, [&a, &b])?;
        let [positives] = dispatch(&Positives, [&difference])?;
        assert_eq!(sum.tensor()?.to_vec::<f64>()?, [4.0, 6.0, 2.5]);
        assert_eq!(positives.tensor()?.to_vec::<f64>()?, [4.0, 1.5]);
        assert_eq!(*positives.spec(), TensorSpec::new([2], dtype));
    }
    Ok(())
}

#[test]
fn dispatch_into_fits_the_outputs_and_keeps_their_contents() -> Result<()> {
    let [a, mut sum, mut difference] =
        [2, 3, 2].map(|count| tensor(&[1.0; 3][..count], [count], DType::F32, &cpu()));
    dispatch_into(&SumAndDifference, [&a, &a], [&mut sum, &mut difference], None)?;
    assert_eq!([sum.to_vec::<f32>()?, difference.to_vec()?], [[3.0; 2], [1.0; 2]]);

    let [mut small, mut ids] = [(1, DType::F32), (2, DType::I32)]
        .map(|(count, dtype)| Tensor::zeros([count], dtype, &cpu()).unwrap());
    assert_refused(dispatch_into(&Wrong(""), [&a], [&mut small], None), "`Wrong`: [2] does not fit");
    assert_refused(dispatch_into(&Wrong(""), [&a], [&mut ids], None), "the shape rule gives f32 [2]");
    assert_refused(dispatch_into(&Wrong("symbol"), [&a], [&mut small], None), "it ran");
    assert_refused(dispatch_into(&Positives, [&a], [&mut sum], None), "it needs scratch");
    Ok(())
}

#[test]
fn a_trace_uses_the_shape_rules_alone() -> Result<()> {
    let x = TensorSpec::new([Dim::symbol("batch"), 8.into()], DType::F32);
    let real = Tensor::zeros([4], DType::F32, &cpu())?;
    let ([last], calls) = trace(|| {
        let [sum, _] = dispatch(&SumAndDifference, [x.clone(), x.clone()])?;
        let (_, inner) = trace(|| dispatch(&Wrong("panics"), [&real]))?;
        assert_eq!(inner.len(), 1);
        let [positives] = dispatch(&Positives, [sum])?;
        dispatch(&Wrong("panics"), [positives])
    })?;
    let lines = calls
        .iter()
        .map(|call| format!("{} {:?} {:?} {}", call.operation, call.inputs, call.outputs, call.flops));
    let expected = [
        "SumAndDifference [f32 [batch, 8], f32 [batch, 8]] [f32 [batch, 8], f32 [batch, 8]] 16*batch",
        "Positives [f32 [batch, 8]] [f32 [at_most(8*batch)]] 0",
        "Wrong [f32 [at_most(8*batch)]] [f32 [at_most(8*batch)]] 0",
    ];
    assert_eq!(Vec::from_iter(lines), expected);
    assert_eq!(calls[0].flops.with("batch", 3).known(), Some(48));
    assert_refused(last.tensor(), "has no storage");

    // A scope that fails is over too.
    assert_refused(
        trace(|| dispatch(&SumAndDifference, [x.clone(), (&real).into()])),
        "f32 [batch, 8] is not f32 [4]",
    );
    assert_refused(dispatch(&Wrong(""), [&real]), "it ran");
    assert_refused(dispatch(&Positives, [x]), "use it only within `trace`");
    Ok(())
}

#[test]
fn mistakes_and_panics_are_errors_that_name_the_operation() -> Result<()> {
    let x = Tensor::zeros([4], DType::F32, &cpu())?;
    let table = [
        ("rule panics", "it panicked: no rule for 4"),
        ("negative", "-5 in f32 [-5] is not a size"),
        ("symbol", "`n` in f32 [n] is not known"),
        ("shrinks", "`compute` changed an output"),
        ("panics", "it panicked: range end index 9"),
        ("launches", "can't launch `none`: its tensors are on cpu"),
    ];
    for (fault, cause) in table {
        assert_refused(dispatch(&Wrong(fault), [&x]), &format!("`Wrong`: {cause}"));
    }
    assert_refused(
        dispatch(&Wrong(""), [&Tensor::zeros([2, 2], DType::F32, &cpu())?]),
        "expected 1 dimensions",
    );
    Ok(())
}
