//! Filling parameters.

use crate::*;

fn values(module: &dyn Module, name: &str) -> Vec<f64> {
    contents(module).into_iter().find(|parameter| parameter.0 == name).unwrap().2.unwrap()
}

#[test]
fn unbound_parameters_are_filled_as_declared_and_bound_ones_only_on_request() -> Result<()> {
    let custom = Custom::declare();
    custom.gain.bind(filled([3], 5.0))?;
    custom.init_weights(&InitSpec::new(1))?;
    assert_eq!(
        [values(&custom, "gain"), values(&custom, "steps"), values(&custom, "inner.bias")],
        [vec![5.0; 3], vec![7.0], vec![0.0; 5]]
    );

    custom.init_weights(&InitSpec::new(2).refill())?;
    assert_eq!(contents(&custom), contents(&Custom::new(2)));
    assert_ne!(values(&custom, "table"), values(&Custom::new(1), "table"));
    Ok(())
}

#[test]
fn the_last_override_that_matches_a_name_or_an_alias_wins() -> Result<()> {
    let model = model();
    let constant = |value| Init::Constant { value };
    let spec = InitSpec::new(0)
        .with("*.bias", constant(1.0))
        .with("blocks.1.*", constant(2.0))
        .with("head.weight", constant(3.0));
    model.init_weights(&spec)?;
    for (name, want) in [
        ("norm.bias", 1.0),
        ("blocks.0.mlp.up.bias", 1.0),
        ("blocks.1.mlp_norm.bias", 2.0),
        ("embedding.wte", 3.0),
    ] {
        assert!(values(&model, name).iter().all(|&value| value == want), "{name}");
    }
    Ok(())
}

#[test]
fn distributions_have_their_spread() -> Result<()> {
    let table = [
        (Init::Normal { std: 0.5 }, 0.25),
        (Init::Uniform { bound: 3.0 }, 3.0),
        (Init::KaimingUniform, 1.0 / 300.0),
    ];
    for (init, variance) in table {
        let layer = linear(100, 401);
        layer.init_weights(&InitSpec::new(0).with("weight", init))?;
        let moment =
            |power| values(&layer, "weight").iter().map(|value| value.powi(power)).sum::<f64>() / 40_100.0;
        assert!(
            moment(1).abs() < 0.02 * f64::sqrt(variance) && (moment(2) / variance - 1.0).abs() < 0.03,
            "{init:?}"
        );
    }
    Ok(())
}

#[test]
fn a_bad_spec_names_the_parameter_and_fills_nothing() {
    for (pattern, init, message) in [
        ("offset", Init::Normal { std: -1.0 }, ["`offset`", "`std`"]),
        ("table", Init::Uniform { bound: f64::NAN }, ["`table`", "`bound`"]),
        ("*set", Init::Constant { value: f64::INFINITY }, ["`offset`", "finite"]),
        ("inner.*", Init::KaimingUniform, ["`inner.bias`", "matrix"]),
        ("steps", Init::Normal { std: 1.0 }, ["`steps`", "constant"]),
        ("ofset", Init::ZEROS, ["no parameter or buffer matches `ofset`", "`offset`"]),
    ] {
        let custom = Custom::declare();
        assert_refused(custom.init_weights(&InitSpec::new(0).with(pattern, init)), &message);
        assert_eq!(custom.resident_bytes(), 0);
    }
}
