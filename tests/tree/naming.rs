//! Names, their order, and sharing.

use crate::*;

fn pair() -> ModuleDict<Box<dyn Module>> {
    let mut root = ModuleDict::<Box<dyn Module>>::new();
    root.insert("z", Box::new(Custom::new(0))).unwrap();
    root.insert("a", Box::new([linear(1, 2), linear(2, 3)].into_iter().collect::<ModuleList<_>>())).unwrap();
    root
}

#[test]
fn members_are_listed_under_dotted_names_in_registration_order() -> Result<()> {
    let root = pair();
    let custom = Custom::new(0);
    let parameters = [
        "z.gain",
        "z.inner.weight",
        "z.inner.bias",
        "z.offset",
        "a.0.weight",
        "a.0.bias",
        "a.1.weight",
        "a.1.bias",
    ];
    assert_eq!(names(root.named_parameters(Depth::All)), parameters);
    assert_eq!(names(root.named_buffers(Depth::All)), ["z.steps", "z.table"]);
    assert_eq!(names(root.named_children(Depth::All)), ["z", "z.inner", "a", "a.0", "a.1"]);
    assert_eq!(names(root.named_children(Depth::Own)), ["z", "a"]);
    assert!(root.named_parameters(Depth::Own).is_empty() && root.named_buffers(Depth::Own).is_empty());
    assert_eq!(names(custom.named_parameters(Depth::Own)), ["gain", "offset"]);
    assert_eq!(names(custom.named_buffers(Depth::Own)), ["steps", "table"]);
    assert_eq!(root.parameter_count(), 3 + 20 + 5 + 4 + 9);
    Ok(())
}

#[test]
fn a_parameter_is_found_by_name_and_role() -> Result<()> {
    let custom = Custom::new(0);
    assert!(custom.get_parameter("offset")?.is_same(&custom.offset));
    assert!(custom.get_buffer("table")?.is_same(&custom.table));
    assert_refused(custom.get_parameter("inner.wieght"), &["did you mean `inner.weight`"]);
    assert_refused(custom.get_parameter("table"), &["no parameter is named `table`"]);
    assert_refused(custom.get_buffer("gain"), &["no buffer is named `gain`"]);
    Ok(())
}

#[test]
fn a_spec_reads_no_weights() -> Result<()> {
    let unbound = Custom::declare();
    let stored = Custom::declare();
    stored
        .load_state_dict(&on_disk(&Custom::new(0))?.0, &LoadOptions::strict().residency(Residency::OnDisk))?;
    for module in [unbound, stored] {
        let spec = module.parameter_spec("inner.weight")?;
        assert_eq!((&*spec.shape, spec.dtype, &spec.device), (&[5, 3][..], DType::F32, &device()));
        assert_eq!(module.resident_bytes(), 0);
    }
    Ok(())
}

#[test]
fn a_released_parameter_keeps_its_place_when_bound_again() -> Result<()> {
    let custom = Custom::new(0);
    let before = contents(&custom);
    let bytes = custom.resident_bytes();
    let gain = custom.gain.to_tensor()?;
    let steps = custom.steps.to_tensor()?;
    custom.release_parameter("gain")?;
    custom.release_buffer("steps")?;
    assert!(!custom.gain.is_bound() && !custom.steps.is_bound());
    assert_eq!(custom.resident_bytes(), bytes - 16);
    assert_refused(custom.state_dict(), &["`gain`", "unbound"]);
    assert_refused(custom.gain.bind(filled([4], 1.0)), &["[3]", "[4]"]);
    custom.steps.bind(steps)?;
    custom.gain.bind(gain)?;
    assert_eq!(contents(&custom), before);
    Ok(())
}

#[test]
fn a_released_weight_is_an_error_to_use() -> Result<()> {
    let mut layer = randomised(linear(3, 5), 0);
    let mut output = layer.build([2, 3])?.new_output()?;
    layer.release_parameter("weight")?;
    assert!(layer.get_parameter("weight")?.grad().is_none());
    assert_refused(layer.forward(&filled([2, 3], 1.0), &mut output), &["unbound"]);
    assert_refused(layer.build([2, 3]), &["`weight` is unbound"]);
    Ok(())
}

#[test]
fn what_is_shared_is_listed_once_under_its_first_name() -> Result<()> {
    let first = linear(3, 3);
    let tied = Linear::tied(&first.get_parameter("weight")?)?;
    let root = randomised(Sequential::new().then(first.clone()).then(tied).then(first), 0);
    assert_eq!(names(root.named_parameters(Depth::All)), ["0.weight", "0.bias"]);
    assert_eq!(names(root.named_children(Depth::All)), ["0", "1"]);
    assert_eq!(root.state_dict()?.names().collect::<Vec<_>>(), ["0.weight", "0.bias"]);
    assert_eq!((root.parameter_count(), root.resident_bytes()), (12, 48));

    root.get_parameter("2.weight")?.bind(filled([3, 3], 2.0))?;
    assert_eq!(root.get_parameter("1.weight")?.to_tensor()?.to_vec::<f32>()?, [2.0; 9]);
    Ok(())
}

#[test]
fn a_dict_keeps_a_replaced_modules_place() -> Result<()> {
    let mut root = pair();
    assert_eq!(root.insert("z", Box::new(Identity::new(&device())))?.unwrap().kind(), "custom");
    assert_eq!(
        root.iter().map(|(name, module)| (name, module.kind())).collect::<Vec<_>>(),
        [("z", "identity"), ("a", "module_list")]
    );
    assert_eq!(root.get("a")?.parameter_count(), 13);
    assert!(root.remove("a").is_some() && root.remove("a").is_none());
    assert_refused(root.get_mut("a"), &["no module is named `a`"]);
    for name in ["", "a.b", "*"] {
        assert_refused(root.insert(name, Box::new(linear(1, 1))), &["can't name a module"]);
    }
    assert_refused(root.build([1]), &["only holds other modules"]);
    Ok(())
}
