//! A run stops at its first non-finite number, and saves none.

use mila::LanguageModel;
use mila::prelude::*;

use crate::common::runs::Scratch;
use crate::common::*;
use crate::probe;

#[test]
fn a_bad_gradient_is_named_where_the_backward_pass_first_made_it() {
    let changes = [
        "model.layers=3",
        "model.bias=false",
        r#"model.overrides=[{"layers": [1], "mlp": "probe"}]"#,
        "train.checkpoint_every=1",
    ];
    for (factor, cause) in [
        (f64::NAN, "the first bad tensor is the gradient of `blocks.1.mlp_norm.weight`"),
        (f64::INFINITY, "the first bad tensor is the gradient of `blocks.1.mlp_norm.weight`"),
        (1e28, "a sum overflowed, and the largest gradient is"),
    ] {
        let scratch = Scratch::new();
        let mut factors = [1.0, 1.0, factor].into_iter();
        probe::in_backward(move || Ok(factors.next().unwrap_or(1.0)));
        assert_refused(scratch.train("run", &changes), &format!("step 3 has a non-finite gradient: {cause}"));
        assert_eq!(scratch.metrics("run").len(), 2);
        assert_eq!(scratch.list("run/checkpoints"), ["step-00000001", "step-00000002"]);

        // The fault does not come again, and has left no trace.
        scratch.resume("run", &changes, None).unwrap();
        scratch.train("whole", &changes).unwrap();
        scratch.assert_same_run("run", "whole");
    }
}

#[test]
fn a_bad_weight_is_named() {
    let scratch = Scratch::new();
    scratch.train("base", &[]).unwrap();
    let model = LanguageModel::open(scratch.path("base"), &cpu()).unwrap();
    let weight = model.model().get_parameter("blocks.1.mlp.up.weight").unwrap();
    weight.update(|values| values.as_mut_slice().map(|values| values[17] = f32::NAN)).unwrap();
    model.save(scratch.path("broken")).unwrap();
    let mut options = scratch.options("run");
    options.init = Some(scratch.path("broken"));
    assert_refused(
        mila::train(&scratch.config(&[]), &options, &cpu(), |_| {}),
        "step 1 has a non-finite loss: the first bad tensor is the weight `blocks.1.mlp.up.weight`",
    );
}

#[test]
fn an_update_that_overflows_is_never_saved() {
    let diverging = [r#"train.optimizer={"type": "sgd", "lr": 1e300}"#, "train.steps=1"];
    for (validation, what) in [("data.validation=0", "update"), ("data.validation=0.2", "validation loss")] {
        let scratch = Scratch::new();
        let outcome = scratch.train("run", &[&diverging[..], &[validation]].concat());
        assert_refused(
            outcome,
            &format!("step 1 has a non-finite {what}: the first bad tensor is the weight"),
        );
        assert!(!scratch.path("run/checkpoints").exists() && !scratch.path("run/model.safetensors").exists());
    }
}
