//! The axes that a map runs over, and how each of its tensors lies along them.

use mila_core::DType;
use mila_core::ops::{MapSpec, Strided};

pub const MAX_AXES: usize = 6;
/// Shorter rows than this would leave most of a vector's lanes idle.
const SHORTEST_ROW: usize = 8;

/// As few axes as serve all of a map's tensors, innermost first. The first is a tile's columns.
#[derive(Clone, Copy, Default)]
pub struct Space {
    /// At least 1. The sizes past it are 1.
    pub rank: usize,
    pub sizes: [usize; MAX_AXES],
    /// The axis of the map's views that gives each one's stride.
    origins: [Option<usize>; MAX_AXES],
}

impl Space {
    pub fn of(map: &MapSpec) -> Self {
        let views = || map.reads.iter().chain([&map.write]).map(|access| access.view.strides());
        let mut space = Self { rank: 0, sizes: [1; MAX_AXES], origins: [None; MAX_AXES] };
        for (axis, &size) in map.write.view.shape().iter().enumerate().rev().filter(|(_, size)| **size != 1) {
            let last = space.rank.saturating_sub(1);
            let continues =
                |inner: usize| views().all(|strides| strides[axis] == strides[inner] * space.sizes[last]);
            if space.origins[last].is_some_and(continues) {
                space.sizes[last] *= size;
            } else {
                space.sizes[space.rank] = size;
                space.origins[space.rank] = Some(axis);
                space.rank += 1;
            }
        }
        space.rank = space.rank.max(1);
        let longer = (1..space.rank).find(|&axis| space.sizes[axis] >= SHORTEST_ROW);
        if let Some(longer) = longer.filter(|_| space.sizes[0] < SHORTEST_ROW) {
            space.sizes[..=longer].rotate_right(1);
            space.origins[..=longer].rotate_right(1);
        }
        space
    }

    pub fn outermost(&self) -> usize {
        self.rank - 1
    }

    pub fn count(&self) -> usize {
        self.sizes.iter().product()
    }
}

/// A tensor's memory, as a map walks it.
#[derive(Clone, Copy)]
pub struct Walk {
    /// The tensor's first element.
    pub address: *mut u8,
    pub dtype: DType,
    pub elements: usize,
    pub offset: usize,
    pub strides: [usize; MAX_AXES],
}

// SAFETY: it is only an address. Whoever follows it answers for that.
unsafe impl Send for Walk {}
// SAFETY: as above.
unsafe impl Sync for Walk {}

impl Walk {
    pub fn new(address: *mut u8, dtype: DType, elements: usize, view: &Strided, space: &Space) -> Self {
        let strides = space.origins.map(|origin| origin.map_or(1, |axis| view.strides()[axis]));
        Self { address, dtype, elements, offset: view.offset(), strides }
    }

    /// The element at `index`.
    #[inline(always)]
    pub fn at(&self, index: &[usize; MAX_AXES]) -> *mut u8 {
        let offset =
            (0..MAX_AXES).fold(self.offset, |offset, axis| offset + index[axis] * self.strides[axis]);
        self.address.wrapping_add(offset * self.dtype.bytes())
    }

    /// Whether each of `slices` equal slices of the outermost axis stays within that same slice of the tensor.
    pub fn is_local(&self, space: &Space, slices: usize) -> bool {
        let outer = space.outermost();
        let mut sizes = space.sizes;
        sizes[outer] /= slices;
        let share = self.elements / slices;
        let reach: usize = sizes.iter().zip(self.strides).map(|(size, stride)| (size - 1) * stride).sum();
        share * slices == self.elements
            && sizes[outer] * self.strides[outer] == share
            && self.offset + reach < share
    }
}
