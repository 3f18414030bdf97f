//! The oldest kernel that a current Debian runs.

use profiler_tests::{Folded, Scratch, guest, workload};

use crate::native::depth;

const SCRIPT: &str = "
uname -r
profilerd &
until profctl status >/dev/null 2>&1; do kill -0 $! || exit; sleep 0.2; done
deep 200 6
python3 deep.py 200 6
echo ==; profctl query --format folded --comm deep
echo ==; profctl query --format folded --ignore '^main$' --focus '^<module>$' --frames managed
echo ==; profctl record -F 97 --format folded -- dd if=/dev/urandom of=/dev/null bs=1M count=100
";

#[test]
fn profiles_on_kernel_6_1() {
    let scratch = Scratch::default();
    let printed = guest::run(SCRIPT, &[scratch.compile("deep.c", "deep", &[]), workload("deep.py")]);
    let [release, c, python, kernel] = printed.split("==\n").collect::<Vec<_>>()[..] else {
        panic!("{printed}")
    };
    assert!(release.starts_with("6.1."), "{release}");
    Folded::parse(c).assert_nearly_all("bottom", 200, |stack| stack[0] == "_start" && depth(stack) == 200);
    Folded::parse(python)
        .assert_nearly_all("bottom", 200, |stack| stack[0] == "<module>" && depth(stack) == 200);
    assert!(Folded::parse(kernel).count(|stack| stack.contains(&"vfs_read_[k]".into())) > 10, "{kernel}");
}
