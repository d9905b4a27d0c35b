//! Arithmetic, comparisons and casts, with broadcasting; and assignment.

use std::ops::{Add, Div, Mul, Neg, RangeBounds, Rem, Sub};

use anyhow::Result;

use super::layout::broadcast_shapes;
use super::node::Paste;
use super::tape::shortcut;
use super::{Blueprint, Kind, LazyTensor, Tracking};
use crate::ops::{Action, Binary, Comparison, Strided, Unary};
use crate::{DType, Shape};

/// An operand: a [`LazyTensor`], a reference to one, or an `f64`, `f32` or `i32`.
///
/// Operands are promoted to the widest of their tensors' types, in the order i32, f32, f64. The 16-bit types count
/// as f32, and so does a floating-point number.
#[derive(Clone, Debug)]
pub struct Term(Value);

#[derive(Clone, Debug)]
enum Value {
    Tensor(LazyTensor),
    /// With the narrowest type that it can be used in.
    Number(f64, DType),
}

macro_rules! terms {
    ($($type:ty => $value:expr;)*) => {$(
        impl From<$type> for Term {
            fn from(value: $type) -> Self {
                Self($value(value))
            }
        }
    )*};
}

terms! {
    LazyTensor => Value::Tensor;
    &LazyTensor => |tensor| Value::Tensor(LazyTensor::clone(tensor));
    f64 => |number| Value::Number(number, DType::F32);
    f32 => |number| Value::Number(f64::from(number), DType::F32);
    i32 => |number| Value::Number(f64::from(number), DType::I32);
}

impl Term {
    fn dtype(&self) -> DType {
        match &self.0 {
            Value::Tensor(tensor) => tensor.dtype(),
            Value::Number(_, dtype) => *dtype,
        }
    }

    fn shape(&self) -> Shape {
        if let Value::Tensor(tensor) = &self.0 { tensor.shape() } else { Shape::default() }
    }
}

/// The type that arithmetic on all of these is done in.
pub(super) fn widest(dtypes: &[DType]) -> DType {
    if dtypes.contains(&DType::F64) {
        DType::F64
    } else if dtypes.iter().any(|dtype| dtype.is_float()) {
        DType::F32
    } else {
        DType::I32
    }
}

impl LazyTensor {
    /// The same number everywhere, on this one's device. It takes no memory unless it is realized.
    pub(super) fn constant(&self, value: f64, shape: Shape, dtype: DType) -> Self {
        Self::full(value, shape, dtype, self.device())
    }

    /// `term` as `shape` and `dtype`, on this one's device.
    pub(super) fn conform(&self, term: Term, shape: Shape, dtype: DType) -> Result<Self> {
        match term.0 {
            Value::Tensor(tensor) => {
                self.expect_beside(&tensor)?;
                Ok(tensor.broadcast(shape)?.cast(dtype))
            }
            Value::Number(number, _) => Ok(self.constant(number, shape, dtype)),
        }
    }

    /// Both operands, broadcast to a common shape and promoted to a common type that is at least `least`.
    fn pair(&self, left: Term, right: Term, least: DType) -> Result<[Self; 2]> {
        let shape = broadcast_shapes(&[left.shape(), right.shape()])?;
        let dtype = widest(&[least, left.dtype(), right.dtype()]);
        Ok([self.conform(left, shape, dtype)?, self.conform(right, shape, dtype)?])
    }

    fn binary(&self, function: Binary, left: Term, right: Term) -> Result<Self> {
        let is_square = function == Binary::Pow && shortcut(matches!(right.0, Value::Number(2.0, _)));
        let [a, b] = self.pair(left, right, if function == Binary::Pow { DType::F32 } else { DType::I32 })?;
        if is_square {
            return Ok(a.square());
        }
        Ok(self.derive(Kind::Elementwise(Action::Binary(function)), a.shape(), a.dtype(), &[&a, &b]))
    }

    fn compare(&self, test: Comparison, left: Term, right: Term) -> Result<Self> {
        let [a, b] = self.pair(left, right, DType::I32)?;
        Ok(self.derive(Kind::Elementwise(Action::Compare(test)), a.shape(), DType::I32, &[&a, &b]))
    }

    fn unary(&self, function: Unary) -> Self {
        let least = if matches!(function, Unary::Neg | Unary::Abs) { DType::I32 } else { DType::F32 };
        let input = self.cast(widest(&[least, self.dtype()]));
        self.derive(Kind::Elementwise(Action::Unary(function)), self.shape(), input.dtype(), &[&input])
    }

    /// `x * x`
    pub fn square(&self) -> Self {
        let x = self.cast(widest(&[self.dtype()]));
        self.derive(Kind::Elementwise(Action::Binary(Binary::Mul)), x.shape(), x.dtype(), &[&x, &x])
    }

    /// In the floats that arithmetic on it is done in.
    pub(super) fn in_floats(&self) -> Self {
        self.cast(widest(&[DType::F32, self.dtype()]))
    }

    /// As another type. A float becomes an integer by rounding towards zero; it saturates, and NaN gives 0.
    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype() { self.clone() } else { self.copied(dtype) }
    }

    /// A contiguous copy, as `dtype`.
    pub(super) fn copied(&self, dtype: DType) -> Self {
        self.derive(Kind::Elementwise(Action::Cast), self.shape(), dtype, &[self])
    }

    /// `then` where this is not zero, and elsewhere `otherwise`.
    pub fn where_(&self, then: impl Into<Term>, otherwise: impl Into<Term>) -> Result<Self> {
        let then = then.into();
        let otherwise = otherwise.into();
        let shape = broadcast_shapes(&[self.shape(), then.shape(), otherwise.shape()])?;
        let dtype = widest(&[then.dtype(), otherwise.dtype()]);
        let mask = self.broadcast(shape)?;
        let mask = if mask.dtype() == DType::I32 { mask } else { mask.ne(0)? };
        let inputs = [&mask, &self.conform(then, shape, dtype)?, &self.conform(otherwise, shape, dtype)?];
        Ok(self.derive(Kind::Elementwise(Action::Choose), shape, dtype, &inputs))
    }

    /// Takes `value`, broadcast to this shape and cast to this dtype. It is written in place, unless another
    /// handle or graph still needs the old value, which it then keeps. If gradients were taken by this tensor, they
    /// can be by its new value.
    pub fn assign(&mut self, value: impl Into<Term>) -> Result<()> {
        let value = self.conform(value.into(), self.shape(), self.dtype())?;
        let is_leaf = self.0.tracking == Tracking::Leaf;
        *self = match self.buffer() {
            Some(_) => self.derive(Kind::Assign, self.shape(), self.dtype(), &[&value, self]),
            None => value,
        };
        if is_leaf {
            *self = self.requires_grad();
        }
        Ok(())
    }

    /// Like [`assign`](Self::assign), for only what [`slice`](Self::slice) would give.
    pub fn assign_slice(
        &mut self,
        axis: isize,
        range: impl RangeBounds<usize>,
        value: impl Into<Term>,
    ) -> Result<()> {
        let (axis, range) = self.resolve_range(axis, range)?;
        let part = Strided::whole(self.shape()).sliced(axis, range);
        let value = self.conform(value.into(), part.shape(), self.dtype())?;
        let is_leaf = self.0.tracking == Tracking::Leaf;
        *self = self.overlaid(part, &value);
        if is_leaf {
            *self = self.requires_grad();
        }
        Ok(())
    }

    /// With `value` in place of the elements at `part`.
    pub(super) fn overlaid(&self, part: Strided, value: &Self) -> Self {
        let blueprint =
            Blueprint::new(Kind::Paste(Paste::Overlay), self.shape(), self.dtype(), self.device());
        blueprint.make_placed([self, value], [Strided::whole(self.shape()), part])
    }
}

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident() $function:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(&self) -> Self {
            self.unary(Unary::$function)
        }
    )*};
    ($($(#[$doc:meta])* $name:ident($this:ident, $other:ident) $make:ident($function:path, $a:ident, $b:ident);)*) => {$(
        $(#[$doc])*
        pub fn $name(&self, $other: impl Into<Term>) -> Result<Self> {
            let $this = self;
            self.$make($function, $a.into(), $b.into())
        }
    )*};
}

/// Functions of each element. All but `abs` give floats.
impl LazyTensor {
    functions! {
        /// `|x|`
        abs() Abs;
        /// The square root.
        sqrt() Sqrt;
        /// `e^x`
        exp() Exp;
        /// The natural logarithm.
        ln() Ln;
        /// The sine, of radians.
        sin() Sin;
        /// The cosine, of radians.
        cos() Cos;
        /// The hyperbolic tangent.
        tanh() Tanh;
        /// `1 / (1 + e^-x)`
        sigmoid() Sigmoid;
        /// `e^x - 1`, which is accurate near zero.
        exp_m1() ExpM1;
        /// `ln(1 + x)`, which is accurate near zero.
        ln_1p() Ln1p;
        /// The standard normal distribution's CDF, `(1 + erf(x / sqrt 2)) / 2`.
        normal_cdf() NormalCdf;
    }
}

/// Functions of two operands, beside `+ - * / %`. A comparison gives i32 ones and zeros.
impl LazyTensor {
    functions! {
        /// The larger; NaN if either is.
        maximum(this, other) binary(Binary::Max, this, other);
        /// The smaller; NaN if either is.
        minimum(this, other) binary(Binary::Min, this, other);
        /// `self` to a power, in floats.
        pow(this, exponent) binary(Binary::Pow, this, exponent);
        /// `self == other`
        eq(this, other) compare(Comparison::Equal, this, other);
        /// `self != other`
        ne(this, other) compare(Comparison::Unequal, this, other);
        /// `self < other`
        lt(this, other) compare(Comparison::Below, this, other);
        /// `self <= other`
        le(this, other) compare(Comparison::AtMost, this, other);
        /// `self > other`
        gt(this, other) compare(Comparison::Below, other, this);
        /// `self >= other`
        ge(this, other) compare(Comparison::AtMost, other, this);
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        operators!(@ $operator $method, LazyTensor);
        operators!(@ $operator $method, &LazyTensor);
    )*};
    (@ $operator:ident $method:ident, $tensor:ty) => {
        impl<R: Into<Term>> $operator<R> for $tensor {
            type Output = Result<LazyTensor>;
            fn $method(self, other: R) -> Self::Output {
                self.binary(Binary::$operator, LazyTensor::clone(&self).into(), other.into())
            }
        }
        operators!(@ $operator $method, f64, $tensor);
        operators!(@ $operator $method, i32, $tensor);
    };
    (@ $operator:ident $method:ident, $number:ty, $tensor:ty) => {
        impl $operator<$tensor> for $number {
            type Output = Result<LazyTensor>;
            fn $method(self, other: $tensor) -> Self::Output {
                other.binary(Binary::$operator, self.into(), LazyTensor::clone(&other).into())
            }
        }
    };
}
operators!(Add add, Sub sub, Mul mul, Div div, Rem rem);

impl Neg for &LazyTensor {
    type Output = LazyTensor;

    fn neg(self) -> LazyTensor {
        self.unary(Unary::Neg)
    }
}

impl Neg for LazyTensor {
    type Output = LazyTensor;

    fn neg(self) -> LazyTensor {
        -&self
    }
}
