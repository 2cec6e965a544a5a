//! Converts Python's settings to the core's configs, and exposes [`natgrad::defaults::torch`] to Python.

use std::str::FromStr;

use natgrad::defaults::torch::{self as defaults, TorchOptions};
use natgrad::fisher::{Kind, Settings, Structure};
use natgrad::optimizer::StepSizeRule;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use strum::VariantNames;

use crate::config::Config;

/// Python resolves "auto" at the first batch. Until then, these stand in for it during validation.
const PLACEHOLDER_STRUCTURE: Structure = Structure::Kfac;
const PLACEHOLDER_KIND: Kind = Kind::Sampled;

fn parse_unless_auto<T: FromStr + VariantNames>(config: &Config<'_>, name: &str) -> PyResult<Option<T>> {
    if config.get::<String>(name)?.is_some_and(|value| value == "auto") { Ok(None) } else { config.get_choice(name) }
}

fn apply_memory_limit(config: &Config<'_>, base: Settings) -> PyResult<Settings> {
    let memory_limit = config.get::<f64>("memory")?.map_or(base.memory_limit, |megabytes| (megabytes * 1e6) as usize);
    Ok(Settings { memory_limit, ..base })
}

/// Reads a `natgrad._config.FisherConfig`.
pub fn parse_fisher_config(config: &Config<'_>) -> PyResult<Settings> {
    let structure = config.get_choice("structure")?.unwrap_or(PLACEHOLDER_STRUCTURE);
    let base =
        apply_memory_limit(config, Settings::new(structure, config.get_choice("kind")?.unwrap_or(PLACEHOLDER_KIND)))?;
    Ok(Settings {
        tolerance: config.get("tolerance")?,
        iterations: config.get("iterations")?.unwrap_or(base.iterations),
        ..base
    })
}

/// Reads a `natgrad.torch._settings.Settings`.
pub fn parse_optimizer_settings(settings: &Config<'_>) -> PyResult<(TorchOptions, Settings)> {
    let options = TorchOptions {
        structure: parse_unless_auto(settings, "structure")?.unwrap_or(PLACEHOLDER_STRUCTURE),
        rule: settings.get_choice("rule")?.unwrap_or(StepSizeRule::Auto),
        damping: settings.get("damping")?,
        kl_limit: settings.get("kl_limit")?,
        momentum: settings.get("momentum")?,
        inverse_update_period: settings.get("refresh_every")?,
    };
    let kind = parse_unless_auto(settings, "kind")?.unwrap_or(PLACEHOLDER_KIND);
    Ok((options, apply_memory_limit(settings, defaults::create_fisher_config(options, kind))?))
}

/// The constants that Python applies itself, by field name.
pub fn create_defaults_dict(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let dict = PyDict::new(py);
    macro_rules! insert_fields {
        ($group:ident: $($field:ident),*) => { $(dict.set_item(stringify!($field), defaults::$group.$field)?;)* };
    }
    insert_fields!(SELECTION: max_sample_space_parameter_count, max_sample_count, max_sample_space_pass_count);
    insert_fields!(SELECTION: max_auto_rule_pass_count, max_other_rule_pass_count, max_fisher_pass_count);
    insert_fields!(SCHEDULE: inverse_update_periods, max_inverse_update_period, inversion_cost_factor);
    insert_fields!(SCHEDULE: max_stale_step_count);
    insert_fields!(MEMORY: max_tile_dim, large_model_parameter_count, max_state_memory_ratio, small_model_megabytes);
    insert_fields!(ESTIMATION: max_position_count, min_item_count, fallback_gradient_count, max_group_count);
    insert_fields!(ESTIMATION: max_micro_batch_count, relative_difference_step);
    insert_fields!(LEARNING_RATE: min_peak_lr, warmup_plateau_step_count, max_warmup_step_count, decay_step_count);
    insert_fields!(LEARNING_RATE: adamw_lr);
    dict.set_item("max_factor_dim", Settings::new(Structure::Kfac, PLACEHOLDER_KIND).widest_factor)?;
    Ok(dict)
}
