//! Attention that is masked at document boundaries, and states that restart there.

use mila::nn::{Batch, Build, Depth};
use mila::prelude::*;
use serde_json::json;

use crate::common::*;

/// Rotary positions are relative, so a masked document must give what it gives as a sequence of its own. So must a
/// separated example with learned positions.
#[test]
fn packed_documents_give_the_loss_and_gradients_of_separate_ones() {
    // Two sequences. Boundaries fall within blocks, pages and spans of keys, and on their edges.
    const LENGTH: usize = 333;
    let sizes = [1, 63, 1, 270 - 65, 63, 256, 7, 70];
    let ids = random_ids("ids", 2 * LENGTH, VOCAB);
    let targets = random_ids("next", 2 * LENGTH, VOCAB);
    let boundaries: Vec<bool> = sizes.iter().flat_map(|&size| (0..size).map(|token| token == 0)).collect();
    let attention =
        |window| json!({"heads": 6, "kv_heads": 2, "head_size": 4, "rope": true, "window": window});
    let delta_net =
        json!({"type": "gated_delta_net", "heads": 4, "key_heads": 2, "head_size": 5, "key_size": 9});
    for (attention, embedding, recompute) in [
        (attention(None), "embedding", false),
        (attention(Some(70)), "embedding", true),
        (attention(None), "lpe", false),
        (json!({"type": "short_conv", "kernel": 4}), "embedding", false),
        (delta_net, "embedding", true),
    ] {
        let config = json!({"vocab": VOCAB, "context": LENGTH, "width": 7, "layers": 2, "embedding": embedding,
            "block": {"attention": attention, "mlp": null}});
        let run = |batches: &[Batch], dtype, device: &Device, recompute| {
            let mut model = model(&config, dtype, device);
            model.build(Build::training([2, LENGTH]).recompute(recompute).poisoned()).unwrap();
            model.backpropagate(batches).unwrap();
            let parameters = model.named_parameters(Depth::All).into_iter();
            let grads: Vec<f64> =
                parameters.flat_map(|(_, parameter)| parameter.grad().unwrap().to_vec().unwrap()).collect();
            vec![("loss".into(), vec![model.take_metrics().unwrap().loss]), ("gradients".into(), grads)]
        };
        let host = cpu();
        let mut end = 0;
        let separate = sizes.map(|size| {
            end += size;
            Batch::new(&ids[end - size..end], &targets[end - size..end], size, &host).unwrap()
        });
        let expected = run(&separate, DType::F64, &host, false);
        let paths = every_isa().map(|(isa, device)| (isa.name(), device, DType::F32, 2e-5));
        for (name, device, dtype, tolerance) in paths.chain([("f64", cpu(), DType::F64, 1e-11)]) {
            let mut packed = Batch::new(&ids, &targets, LENGTH, &device).unwrap();
            let separate = if embedding == "lpe" { Batch::separate_examples } else { Batch::mask_documents };
            separate(&mut packed, &boundaries).unwrap();
            assert_all_close(&run(&[packed], dtype, &device, recompute), &expected, tolerance, name);
        }
    }
}

#[test]
fn a_mask_fits_its_batch_and_lasts_until_the_next_fill() {
    let device = cpu();
    let ids = random_ids("ids", 7, VOCAB);
    let mut model =
        model(&json!({"vocab": VOCAB, "context": 6, "width": 8, "layers": 1}), DType::F64, &device);
    model.build(Build::evaluation([1, 6])).unwrap();
    let mut loss =
        |batch: &Batch| model.evaluate(batch).and_then(|()| Ok(model.take_metrics()?.loss)).unwrap();
    let mut batch = Batch::new(&ids[..6], &ids[1..], 6, &device).unwrap();
    let plain = loss(&batch);
    assert_refused(batch.mask_documents(&[true; 5]), "5 document boundaries do not fit");
    batch.mask_documents(&[true; 6]).unwrap();
    assert_ne!(loss(&batch), plain);
    batch.fill(&ids[..6], &ids[1..], 6).unwrap();
    assert_eq!(loss(&batch), plain);
}
