//! Sizes that may be unknown: polynomials in symbols, and in counts that depend on data.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Add, Div, Mul, Sub};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// One dimension of a [`TensorSpec`](super::TensorSpec): a number, a symbol, a count that depends on data, or
/// arithmetic on those. Sums and products are equal if they are the same polynomial. Numbers never allocate.
///
/// ```
/// use mila::custom::Dim;
///
/// let time = Dim::symbol("time");
/// let windows = (&time - 4) / 2 + 1;
/// assert_eq!(windows.known(), None);
/// assert_eq!(windows.with("time", 10).known(), Some(4));
/// assert_eq!(&time + &time, time * 2);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Dim(Form);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Form {
    /// Signed, so that `length - taps + 1` may pass below zero.
    Number(i128),
    /// At least one term has an unknown, and no coefficient is zero.
    Sum(Arc<Terms>),
}

/// The coefficient of each sorted product of unknowns.
type Terms = BTreeMap<Vec<Unknown>, i128>;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Unknown {
    Symbol(String),
    Count { id: u64, most: Dim },
    Quotient(Dim, usize),
}

impl Dim {
    /// A size that is known only by its name, such as `batch`.
    pub fn symbol(name: &str) -> Self {
        Unknown::Symbol(name.into()).into_dim()
    }

    /// A size that depends on the data, up to `most`. It equals only its own clones.
    pub fn at_most(most: impl Into<Dim>) -> Self {
        static COUNTS: AtomicU64 = AtomicU64::new(0);
        Unknown::Count { id: COUNTS.fetch_add(1, Ordering::Relaxed), most: most.into() }.into_dim()
    }

    /// The size, if it is a number and not negative.
    pub fn known(&self) -> Option<usize> {
        self.number()?.try_into().ok()
    }

    /// This dimension, with `size` in place of the symbol `name`.
    pub fn with(&self, name: &str, size: usize) -> Self {
        let replace = |unknown: &Unknown| match unknown {
            Unknown::Symbol(own) if own == name => size.into(),
            Unknown::Symbol(_) => unknown.clone().into_dim(),
            Unknown::Count { id, most } => Unknown::Count { id: *id, most: most.with(name, size) }.into_dim(),
            Unknown::Quotient(whole, parts) => whole.with(name, size) / *parts,
        };
        self.terms().iter().fold(0.into(), |sum, (unknowns, &coefficient)| {
            sum + unknowns.iter().map(replace).fold(Self::of_number(coefficient), Mul::mul)
        })
    }

    /// The value, if it has no unknown. It may be negative, or too large to be a size.
    #[doc(hidden)]
    pub fn number(&self) -> Option<i128> {
        if let Form::Number(number) = self.0 { Some(number) } else { None }
    }

    #[doc(hidden)]
    pub fn of_number(number: i128) -> Self {
        Self(Form::Number(number))
    }

    /// The most that it can be, unless it has a symbol.
    pub(crate) fn most(&self) -> Option<i128> {
        let Form::Sum(terms) = &self.0 else { return self.number() };
        terms.iter().try_fold(0i128, |sum, (unknowns, &coefficient)| {
            let term = unknowns.iter().try_fold(coefficient, |product, unknown| match unknown {
                Unknown::Symbol(_) => None,
                Unknown::Count { most, .. } => Some(product.saturating_mul(most.most()?)),
                Unknown::Quotient(whole, parts) => {
                    Some(product.saturating_mul(whole.most()? / *parts as i128))
                }
            })?;
            // A negative term is largest when its count is 0.
            Some(sum.saturating_add(if unknowns.is_empty() { term } else { term.max(0) }))
        })
    }

    fn terms(&self) -> Terms {
        match &self.0 {
            Form::Number(number) => [(Vec::new(), *number)].into(),
            Form::Sum(terms) => Terms::clone(terms),
        }
    }

    fn sum_of(parts: impl IntoIterator<Item = (Vec<Unknown>, i128)>) -> Self {
        let mut terms = Terms::new();
        for (mut unknowns, coefficient) in parts {
            unknowns.sort();
            let total = terms.entry(unknowns).or_default();
            *total = total.saturating_add(coefficient);
        }
        terms.retain(|_, coefficient| *coefficient != 0);
        if terms.keys().all(Vec::is_empty) {
            return Self::of_number(terms.into_values().sum());
        }
        Self(Form::Sum(Arc::new(terms)))
    }

    fn plus(&self, other: Self) -> Self {
        match self.number().zip(other.number()) {
            Some((a, b)) => Self::of_number(a.saturating_add(b)),
            None => Self::sum_of(self.terms().into_iter().chain(other.terms())),
        }
    }

    fn minus(&self, other: Self) -> Self {
        self.plus(other.times(Self::of_number(-1)))
    }

    fn times(&self, other: Self) -> Self {
        if let Some((a, b)) = self.number().zip(other.number()) {
            return Self::of_number(a.saturating_mul(b));
        }
        let left = self.terms();
        let right = other.terms();
        Self::sum_of(left.iter().flat_map(|(xs, a)| {
            right.iter().map(move |(ys, b)| ([&xs[..], ys].concat(), a.saturating_mul(*b)))
        }))
    }
}

impl Unknown {
    fn into_dim(self) -> Dim {
        Dim::sum_of([(vec![self], 1)])
    }
}

impl From<usize> for Dim {
    fn from(size: usize) -> Self {
        Self::of_number(size as i128)
    }
}

impl From<&usize> for Dim {
    fn from(size: &usize) -> Self {
        (*size).into()
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident $work:ident),*) => {$(
        impl<R: Into<Dim>> $operator<R> for &Dim {
            type Output = Dim;
            fn $method(self, other: R) -> Dim {
                self.$work(other.into())
            }
        }

        impl<R: Into<Dim>> $operator<R> for Dim {
            type Output = Dim;
            fn $method(self, other: R) -> Dim {
                self.$work(other.into())
            }
        }
    )*};
}
operators!(Add add plus, Sub sub minus, Mul mul times);

/// Rounds down. As with integers, a divisor of zero panics.
impl Div<usize> for &Dim {
    type Output = Dim;

    fn div(self, parts: usize) -> Dim {
        let divisor = parts as i128;
        match &self.0 {
            Form::Number(number) => Dim::of_number(number.div_euclid(divisor)),
            Form::Sum(terms) if terms.values().all(|coefficient| coefficient % divisor == 0) => {
                Dim::sum_of(self.terms().into_iter().map(|(unknowns, factor)| (unknowns, factor / divisor)))
            }
            Form::Sum(_) => Unknown::Quotient(self.clone(), parts).into_dim(),
        }
    }
}

impl Div<usize> for Dim {
    type Output = Dim;

    fn div(self, parts: usize) -> Dim {
        &self / parts
    }
}

impl fmt::Display for Unknown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Symbol(name) => f.write_str(name),
            Self::Count { most, .. } => write!(f, "at_most({most})"),
            Self::Quotient(whole, parts) => write!(f, "(({whole})/{parts})"),
        }
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let term = |(unknowns, coefficient): (Vec<Unknown>, i128)| {
            let number =
                (coefficient.abs() != 1 || unknowns.is_empty()).then(|| coefficient.abs().to_string());
            let factors = Vec::from_iter(number.into_iter().chain(unknowns.iter().map(Unknown::to_string)));
            format!("{} {}", if coefficient < 0 { " -" } else { " +" }, factors.join("*"))
        };
        let sum: String = self.terms().into_iter().rev().map(term).collect();
        f.pad(&sum.strip_prefix(" + ").map_or_else(|| sum.replacen(" - ", "-", 1), String::from))
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Random;

    /// A formula in `a` and `b`, and its value where they are `sizes`.
    fn formula(random: Random, depth: u32, sizes: [usize; 2]) -> (Dim, i128) {
        let pick = random.below(0, if depth == 0 { 3 } else { 7 });
        let number = random.below(1, 4) as usize + 1;
        let part = |label| formula(random.fork(label), depth - 1, sizes);
        match pick {
            0 => (Dim::symbol("a"), sizes[0] as i128),
            1 => (Dim::symbol("b"), sizes[1] as i128),
            2 => (number.into(), number as i128),
            _ => match (pick, part(1), part(2)) {
                (3, (x, a), (y, b)) => (x + y, a + b),
                (4, (x, a), (y, b)) => (x - y, a - b),
                (5, (x, a), (y, b)) => (x * y, a * b),
                (_, (x, a), _) => (x / number, a.div_euclid(number as i128)),
            },
        }
    }

    #[test]
    fn formulas_give_what_integers_do() {
        for case in 0..2000 {
            let sizes = [8, 9].map(|index| Random::new(case).below(index, 12) as usize);
            let (dim, value) = formula(Random::new(case), 4, sizes);
            assert_eq!(dim.with("a", sizes[0]).with("b", sizes[1]).number(), Some(value), "{dim}");
        }
    }

    #[test]
    fn equal_polynomials_are_equal_and_counts_are_not() {
        let a = Dim::symbol("a");
        let b = Dim::symbol("b");
        let count = Dim::at_most(5);
        assert_eq!((&a + &b) * (&a - &b), &a * &a - &b * &b);
        assert_eq!((&a * 6 + 3) / 3, &a * 2 + 1);
        assert_eq!((&a * &b * 2 - 1).to_string(), "2*a*b - 1");
        assert_ne!(count, Dim::at_most(5));
        let bounds = [&count * 2 + 1, Dim::from(7) - &count, &count / 2, &count + &a].map(|dim| dim.most());
        assert_eq!(bounds, [Some(11), Some(7), Some(2), None]);
    }
}
