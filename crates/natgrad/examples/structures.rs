//! Prints a small network as JSON, with each structure's Fisher product, solution and diagonal.
//! The tests of other backends use the output as their reference.

use natgrad::backend::Cpu;
use natgrad::fisher::{Kind, Settings, Structure};
use natgrad::likelihood::Categorical;
use natgrad::model::{Activation, Mlp, Model, Objective};
use natgrad::{Fisher, Matrix};
use serde_json::{Map, json};
use strum::VariantArray;

fn to_nested_rows(matrix: &Matrix<f64>) -> Vec<Vec<f64>> {
    (0..matrix.rows()).map(|row| matrix.row(row).to_vec()).collect()
}

fn main() -> natgrad::Result<()> {
    let make_matrix =
        |rows, columns| Matrix::from_fn(rows, columns, |i, j| (((i + 2) * (3 * j + rows)).pow(2) as f64).sin());
    let (inputs, labels) = (make_matrix(12, 3), Vec::from_iter((0..12).map(|row| row % 3)));
    let model = Mlp::new(&[3, 4, 3], Activation::Tanh);
    let parameters = Vec::from_iter(model.blocks().iter().map(|block| make_matrix(block.rows, block.columns)));
    let data = (inputs.clone(), Matrix::from_fn(12, 1, |row, _| labels[row] as f64));
    let mut objective = Objective::new(model, parameters.clone(), Categorical::new(3), data)?;

    let (to_nested_blocks, mut structures) =
        (|blocks: &[Matrix<f64>]| Vec::from_iter(blocks.iter().map(to_nested_rows)), Map::new());
    for &structure in Structure::VARIANTS.iter().filter(|&&structure| structure != Structure::Whitening) {
        let settings = Settings { tolerance: Some(1e-10), ..Settings::new(structure, Kind::Exact) };
        let mut fisher = Fisher::new(Cpu::default(), objective.blocks(), settings)?;
        fisher.accumulate(objective.batches(12))?;
        let results = json!({
            "product": to_nested_blocks(&fisher.multiply(&parameters)?),
            "solution": to_nested_blocks(&fisher.solve(&parameters, 0.1)?),
            "diagonal": to_nested_blocks(&fisher.diagonal()?),
        });
        structures.insert(structure.to_string(), results);
    }
    let output = json!({
        "inputs": to_nested_rows(&inputs),
        "labels": labels,
        "parameters": to_nested_blocks(&parameters),
        "structures": structures,
    });
    println!("{output}");
    Ok(())
}
