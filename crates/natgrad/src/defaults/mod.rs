//! Every tuned constant, as a named field with its source, and the optimizer config for each kind of problem.

/// Declares a struct and its one constant, so that each field's value stands beside its documentation.
macro_rules! defaults {
    ($(
        $(#[$group_doc:meta])*
        $visibility:vis $constant:ident: $group:ident { $($(#[$doc:meta])* $field:ident: $type:ty = $value:expr,)* }
    )*) => {$(
        $(#[$group_doc])*
        #[derive(Clone, Copy, Debug)]
        $visibility struct $group { $($(#[$doc])* pub $field: $type,)* }

        $(#[$group_doc])*
        $visibility const $constant: $group = $group { $($field: $value,)* };
    )*};
}

pub mod data;
pub mod fisher;
pub mod fit;
pub mod mlp;
pub mod optimizer;
pub mod policy;
pub mod torch;
pub mod training;
pub mod whitening;
