//! Bad input is refused on a GPU as it is on the CPU: at once, and by name.

use mila::Result;
use mila::nn::*;
use mila::prelude::*;

use crate::support::{CPU, CUDA};

fn refusal<T>(outcome: Result<T>) -> String {
    format!("{:#}", outcome.err().expect("it should have been refused"))
}

#[test]
#[ignore = "needs CUDA"]
fn ids_and_positions_out_of_range() -> Result<()> {
    let run = |device: &Device| -> Result<Vec<String>> {
        let mut lpe = Lpe::new(LpeConfig::new(5, 4, 8), device)?;
        let mut output = lpe.build([1, 2])?.new_output()?;
        let ids = |ids: [i32; 2]| Tensor::from_slice(&ids, [1, 2], device);
        let mut model = Model::new(
            ModelConfig::from_json(r#"{"vocab": 5, "context": 4, "width": 8, "layers": 0}"#)?,
            device,
        )?;
        model.build([1, 2])?;
        Ok(vec![
            refusal(lpe.forward(&ids([0, 5])?, &mut output)),
            refusal(lpe.forward(&ids([-1, 0])?, &mut output)),
            refusal(lpe.decode(&ids([0, 1])?, &mut output, 3)),
            refusal(lpe.backward(&ids([7, 0])?, &output)),
            refusal(model.evaluate(&Batch::new(&[0, 1], &[1, 5], 2, device)?)),
        ])
    };
    assert_eq!(run(&CUDA)?, run(&CPU)?);
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_bad_id_that_the_host_has_not_seen_gives_nan() -> Result<()> {
    let mut table = Embedding::new(EmbeddingConfig::new(5, 8), &CUDA)?;
    let mut output = table.build([1, 2])?.new_output()?;
    let mut ids = Tensor::zeros([1, 2], DType::I32, &CUDA)?;
    ids.copy_from(&Tensor::from_slice(&[4, 1 << 30], [1, 2], &CUDA)?)?;
    table.forward(&ids, &mut output)?;
    assert_eq!(
        output.to_vec::<f32>()?.iter().map(|value| value.is_nan()).collect::<Vec<_>>(),
        [[false; 8], [true; 8]].concat()
    );
    table.backward(&ids, &output)?;
    assert!(
        table.get_parameter("weight")?.grad().unwrap().to_vec::<f32>()?.iter().all(|grad| grad.is_finite())
    );
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn tensors_that_a_kernel_would_misread() -> Result<()> {
    let mut linear = Linear::new(LinearConfig::new(8, 8), &CUDA)?;
    let mut output = linear.build([2, 8])?.new_output()?;
    let zeros = |dtype, device: &Device| Tensor::zeros([2, 8], dtype, device);
    assert!(refusal(linear.forward(&zeros(DType::F32, &CPU)?, &mut output)).contains("the input is on cpu"));
    assert!(refusal(linear.forward(&zeros(DType::BF16, &CUDA)?, &mut output)).contains("of f32"));
    assert!(refusal(linear.forward(&output, &mut zeros(DType::F32, &CPU)?)).contains("on cpu"));
    assert!(refusal(linear.build(Build::training([2, 8]).dtype(DType::F64))).contains("for f64 use the CPU"));
    assert!(refusal(Tensor::zeros([1 << 42], DType::F32, &CUDA)).contains("17592187 MB more is needed"));
    Ok(())
}
