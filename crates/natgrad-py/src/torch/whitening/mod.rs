//! [`natgrad::whitening`] on PyTorch tensors, which Python owns.

mod controller;
mod device;
mod host;
mod plan;

pub use controller::WhiteningController;
use natgrad::linalg::stack::Tiling;
use natgrad::whitening::BasisUpdate;
pub use plan::WhiteningPlanner;

/// In Python, the dimension and the tile dimension of the rows and of the columns.
type TilingPairs = [(usize, usize); 2];

/// In Python, the iteration count and the damping.
type BasisUpdatePair = (usize, f64);

fn parse_tilings(pairs: TilingPairs) -> [Tiling; 2] {
    pairs.map(|(dim, tile_dim)| Tiling { dim, tile_dim })
}

fn parse_basis_update((iteration_count, damping): BasisUpdatePair) -> BasisUpdate {
    BasisUpdate { iteration_count, damping }
}
