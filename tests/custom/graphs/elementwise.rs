//! Random elementwise steps.

use mila::Result;
use mila::lazy::LazyTensor;
use ndarray::{ArrayD, Zip};

use super::{Maker, Mirrored, ROUNDING};

type Unary = (fn(&LazyTensor) -> LazyTensor, fn(f64) -> f64);
type Binary = (fn(&LazyTensor, &LazyTensor) -> Result<LazyTensor>, fn(f64, f64) -> f64);

fn zipped(a: &ArrayD<f64>, b: &ArrayD<f64>, function: impl Fn(f64, f64) -> f64) -> ArrayD<f64> {
    let shape = (a + b).raw_dim();
    Zip::from(a.broadcast(shape.clone()).unwrap())
        .and(b.broadcast(shape).unwrap())
        .map_collect(|&a, &b| function(a, b))
}

impl Maker<'_> {
    pub fn elementwise(&mut self, a: &Mirrored) -> Result<Option<Mirrored>> {
        let b = self.partner(a.array.shape())?;
        let mask = self.partner(a.array.shape())?;
        let exact = a.error == 0.0;
        let both = a.error + b.error;
        let unary = |(lazy, plain): Unary, error| Mirrored::new(lazy(&a.lazy), a.array.mapv(plain), error);
        let binary = |(lazy, plain): Binary, error| {
            lazy(&a.lazy, &b.lazy).map(|lazy| Mirrored::new(lazy, zipped(&a.array, &b.array, plain), error))
        };
        let signs: [Unary; 2] = [(|x| -x, |x| -x), (LazyTensor::abs, f64::abs)];
        let gentle: [Unary; 4] = [
            (LazyTensor::sin, f64::sin),
            (LazyTensor::cos, f64::cos),
            (LazyTensor::tanh, f64::tanh),
            (LazyTensor::sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
        ];
        let steep: [Unary; 3] = [
            (LazyTensor::exp, f64::exp),
            (|x| x.abs().ln(), |x| x.abs().ln()),
            (|x| x.abs().sqrt(), |x| x.abs().sqrt()),
        ];
        let sums: [Binary; 4] = [
            (|a, b| a + b, |a, b| a + b),
            (|a, b| a - b, |a, b| a - b),
            (|a, b| a.maximum(b), f64::max),
            (|a, b| a.minimum(b), f64::min),
        ];
        let jumps: [Binary; 8] = [
            (|a, b| a / b, |a, b| a / b),
            (|a, b| a % b, |a, b| a % b),
            (|a, b| a.eq(b), |a, b| f64::from(a == b)),
            (|a, b| a.ne(b), |a, b| f64::from(a != b)),
            (|a, b| a.lt(b), |a, b| f64::from(a < b)),
            (|a, b| a.le(b), |a, b| f64::from(a <= b)),
            (|a, b| a.gt(b), |a, b| f64::from(a > b)),
            (|a, b| a.ge(b), |a, b| f64::from(a >= b)),
        ];
        Ok(Some(match self.below(11) {
            0 => unary(self.pick(&signs), a.error),
            1 => unary(self.pick(&gentle), a.error + ROUNDING),
            2 if exact => unary(self.pick(&steep), ROUNDING),
            3 | 4 => binary(self.pick(&sums), both)?,
            5 => binary(
                (|a, b| a * b, |a, b| a * b),
                a.error * (b.largest() + b.error) + b.error * a.largest(),
            )?,
            6 if both == 0.0 => binary(self.pick(&jumps), 0.0)?,
            7 if both == 0.0 => binary((|a, b| a.abs().pow(b), |a, b| a.abs().powf(b)), ROUNDING)?,
            8 if exact => Mirrored::new(a.lazy.cast(self.pick(self.dtypes)), a.array.clone(), 0.0),
            9 if mask.error == 0.0 => {
                let kept = zipped(&mask.array, &a.array, |mask, a| if mask != 0.0 { a } else { 0.0 });
                let rest = zipped(&mask.array, &b.array, |mask, b| if mask != 0.0 { 0.0 } else { b });
                Mirrored::new(mask.lazy.where_(&a.lazy, &b.lazy)?, kept + rest, both)
            }
            10 => Mirrored::new((2 - &a.lazy)?, 2.0 - &a.array, a.error),
            _ => return Ok(None),
        }))
    }
}
