//! What a call stack is named after, and how much of it is kept.

use serde_json::Value;

use crate::support::*;

const TORCH: (&str, &str) = ("/env/lib/python3.12/site-packages/torch/nn/module.py", "_call_impl");
const EMPTY: (&str, &str) = ("", "at::detail::empty_cuda(c10::ArrayRef<long>, c10::ScalarType)");

fn job(stacks: &[&[(&str, &str)]]) -> Vec<u8> {
    let allocate =
        |(at, stack): (u64, _)| with(event("alloc", at * 100, 99 - at), "frames", frames(stack));
    snapshot(&[], &(0..).zip(stacks.iter().copied()).map(allocate).collect::<Vec<_>>())
}

fn names(stacks: &[&[(&str, &str)]]) -> Vec<Value> {
    let report = explain(job(stacks), &[]);
    report["live_at_peak"].as_array().unwrap().iter().map(|row| row["site"].clone()).collect()
}

#[test]
fn a_site_is_the_users_own_line_and_short() {
    let found = names(&[
        &[("/tmp/torchinductor_me/qq/cqq4.py", "call"), TORCH, ("/home/me/net.py", "compiled")],
        &[EMPTY, ("/src/Objects/call.c", "_PyObject_Call"), ("/home/me/net.py", "native")],
        &[(r"C:\env\Lib\site-packages\timm\mlp.py", "forward"), (r"C:\me\run.py", "windows")],
        &[("/home/me/vision/model.py", "same")],
        &[("/home/me/text/model.py", "same")],
    ]);
    let own = ["net.py:7 compiled", "net.py:7 native", "run.py:7 windows"];
    assert_eq!(found, [&own[..], &["vision/model.py:7 same", "text/model.py:7 same"]].concat());
}

#[test]
fn without_a_line_of_the_users_the_operator_will_do() {
    let node = "torch::autograd::generated::MulBackward0::apply(std::vector<at::Tensor>&&)";
    let [inner, outer] = ["addmm", "linear"].map(|op| format!("at::_ops::{op}::call(at::Tensor)"));
    let found = names(&[
        &[EMPTY, ("??", &inner), ("??", node)],
        &[EMPTY, ("??", &inner), ("??", &outer), TORCH],
        &[TORCH, ("/env/site-packages/vllm/llama.py", "forward")],
        &[EMPTY, ("", "void at::native::(anonymous namespace)::sort<float>(at::Tensor const&)")],
    ]);
    assert_eq!(found, ["MulBackward0::apply", "aten::linear", "llama.py:7 forward", "sort"]);
}

#[test]
fn a_stack_is_whole_or_says_where_it_is_cut() {
    for (depth, is_cut) in [(511, false), (611, true)] {
        let (stack, page) = ([vec![TORCH; depth], vec![("main.py", "top")]].concat(), saved(""));
        let stack = [&[("net.py", "inner")], &stack[1..]].concat();
        explain(job(&[&stack]), &["--html", page.path().to_str().unwrap()]);
        let page = std::fs::read_to_string(page.path()).unwrap();
        assert!(page.contains("main.py:7 top"));
        assert_eq!(page.contains("100 frames left out"), is_cut);
    }
}
