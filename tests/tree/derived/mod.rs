//! What the macros write does what hand-written code does.

mod bottleneck;

use std::collections::HashMap;

use bottleneck::{Bottleneck, BottleneckConfig};
use mila::gradcheck;
use serde_json::json;

use crate::*;

/// `Custom`, derived.
#[derive(Module)]
#[module(kind = "custom", check_cast = Self::can_cast)]
struct Derived {
    gain: Parameter,
    #[module(buffer)]
    steps: Parameter,
    inner: Linear,
    #[module(buffer, persistent = false)]
    table: Parameter,
    #[module(rename = "offset")]
    shift: Parameter,
    refuses: Option<DType>,
}

impl Derived {
    fn can_cast(&self, _: Option<&Device>, dtype: Option<DType>) -> Result<()> {
        anyhow::ensure!(dtype.is_none() || dtype != self.refuses, "its table needs every bit");
        Ok(())
    }
}

#[test]
fn a_derived_module_lists_what_a_hand_written_one_does() -> Result<()> {
    let custom = Custom::new(1);
    let Custom { gain, steps, inner, table, offset, .. } = custom.clone();
    let mut derived = Derived { gain, steps, inner, table, shift: offset, refuses: Some(DType::BF16) };
    assert_eq!(format!("{:?}", &derived as &dyn Module), format!("{:?}", &custom as &dyn Module));
    assert_eq!(contents(&derived), contents(&custom));
    assert!(derived.state_dict()?.names().eq(custom.state_dict()?.names()));
    assert_refused(derived.to(DType::BF16), &["its table needs every bit"]);
    assert_refused(derived.build([1, 3]), &["only holds other modules"]);
    Ok(())
}

#[derive(Module)]
#[module(chain(first, last))]
struct ManyFields<L: Layer> {
    last: Box<dyn Layer>,
    first: L,
    present: Option<Parameter>,
    absent: Option<Linear>,
    heads: Vec<Tanh>,
    pair: [Parameter; 2],
    sizes: Vec<usize>,
    #[module(skip)]
    _spares: HashMap<u8, Linear>,
}

#[test]
fn fields_are_listed_in_order_and_a_chain_is_planned_in_its_own() -> Result<()> {
    let gain = || Parameter::new([1], Init::ONES, &device());
    let mut module = ManyFields {
        last: Box::new(linear(5, 7)),
        first: linear(3, 5),
        present: Some(gain()),
        absent: None,
        heads: vec![Tanh::new(&device()); 2],
        pair: [gain(), gain()],
        sizes: vec![1, 2],
        _spares: HashMap::from([(0, linear(1, 1))]),
    };
    assert_eq!(module.kind(), "many_fields");
    assert_eq!(
        names(module.named_parameters(Depth::All)),
        ["last.weight", "last.bias", "first.weight", "first.bias", "present", "pair.0", "pair.1"]
    );
    assert_eq!(names(module.named_children(Depth::All)), ["last", "first", "heads.0", "heads.1"]);
    assert_eq!(*module.estimate([2, 3])?.output, [2, 7]);
    assert_refused(module.estimate([2, 4]), &["can't build `first`"]);
    Ok(())
}

#[test]
fn a_config_has_defaults_and_inherits_only_what_is_unset() -> Result<()> {
    assert_eq!(serde_json::to_value(BottleneckConfig::default())?, json!({"rank": 16}));
    let read: BottleneckConfig = serde_json::from_value(json!({"width": 7}))?;
    assert_eq!((read.width, read.rank), (7, 16));

    let mut site = Site::default();
    site.width = 12;
    site.bias = Some(false);
    site.output_init = Some(Init::ZEROS);
    let mut config = LinearConfig::default().with_outputs(5).with_bias(true);
    Linear::inherit(&mut config, &site);
    assert_eq!(
        (config.inputs, config.outputs, config.bias, config.init),
        (12, 5, Some(true), Some(Init::ZEROS))
    );

    let mut config = BottleneckConfig::new(7).with_rank(99);
    Bottleneck::shrink(&mut config);
    assert_eq!((config.width, config.rank), (0, 3));
    Ok(())
}

#[test]
fn the_guides_layer_joins_a_model_and_passes_its_gradient_check() -> Result<()> {
    let guide = include_str!("../../../docs/custom-layers.md");
    assert!(
        guide.contains(include_str!("bottleneck.rs")),
        "docs/custom-layers.md must show bottleneck.rs whole"
    );

    register::<Bottleneck>("bottleneck")?;
    let config = ModelConfig::from_json(
        r#"{"vocab": 5, "context": 4, "width": 8, "layers": 1, "block": {"mlp": {"type": "bottleneck", "rank": 6}}}"#,
    )?;
    let model = Model::declare(config.clone(), &device())?;
    assert_eq!(*model.parameter_spec("blocks.0.mlp.down.weight")?.shape, [6, 8]);
    let checks = gradcheck::model(&config, &device())?;
    assert!(checks.iter().any(|check| check.name == "bottleneck"));
    assert!(checks.iter().all(|check| check.passed), "{checks:?}");

    let misspelt = ModelConfig::from_json(r#"{"block": {"mlp": {"type": "bottleneck", "rnak": 6}}}"#);
    assert_refused(misspelt, &["unknown key `rnak`", "did you mean `rank`"]);
    Ok(())
}

#[test]
fn each_built_in_type_is_registered_under_its_own_kind() -> Result<()> {
    for sample in gradcheck::built_in_samples() {
        assert_eq!(sample.config["type"], sample.declare(&device())?.kind(), "{}", sample.name);
    }
    Ok(())
}
