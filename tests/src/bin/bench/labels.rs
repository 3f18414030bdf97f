//! What a program's labels add to a sample.

use crate::meter::median;
use crate::sections::{heading, ours};
use crate::targets::{python, spawn};

/// Each with its labels, and how many other context variables it has.
const CASES: [(&str, &str, &str); 7] = [
    ("No context variable", "", "0"),
    ("10 other variables", "", "10"),
    ("1,000 other variables", "", "1000"),
    ("Two labels", "tenant=acme,route=/orders", "0"),
    ("Two labels among 10 variables", "tenant=acme,route=/orders", "10"),
    ("Two labels among 1,000 variables", "tenant=acme,route=/orders", "1000"),
    ("A new value in every sample", "tenant=acme,request={}", "0"),
];

pub(crate) fn added_cost() {
    heading("Labels on Python 3.13 at 997 Hz, µs a sample", &["Program", "BPF", "Daemon", "Added"]);
    let mut plain = None;
    for (name, labels, others) in CASES {
        let costs = [(); 3].map(|()| {
            let target = spawn(&python("3.13", &["labelled.py", "forever", labels, others]));
            ours(&target.pid(), 997).cost
        });
        let (bpf, user) = (median(costs.map(|cost| cost.bpf)), median(costs.map(|cost| cost.user)));
        let added = bpf + user - *plain.get_or_insert(bpf + user);
        println!("| {name} | {bpf:.2} | {user:.2} | {added:.2} |");
    }
}
