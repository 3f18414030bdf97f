//! What is kept of the title that a process has written over its arguments. Many titles repeat those arguments, which
//! may be secrets, so past the kernel's 15 bytes only the parts of `program: role [name]` are kept.

use profiler_model::bytes::{text_until_nul, until_nul};
use profiler_model::process::COMM_BYTES;

const MOST_BYTES: usize = 120;

/// `None` unless the command line is a title that begins with `comm`, and more than that can be kept.
pub(crate) fn public_title(comm: &str, command_line: &[u8]) -> Option<String> {
    if text_until_nul(command_line.get(..COMM_BYTES)?) != comm {
        return None;
    }
    let title = str::from_utf8(until_nul(command_line)).ok()?;
    let (program, mut kept) = (title.split(' ').next()?, 0);
    for (index, word) in title.split(' ').enumerate() {
        let end = kept + usize::from(index > 0) + word.len();
        let is_role = index == 1 && program.ends_with(':');
        // Celery's is `[celeryd: NODE@HOST:PROCESS]`.
        let is_node = is_role && program.starts_with('[') && is_plain(&word.replacen('@', "", 1));
        // After an option or a script's path it would be an argument.
        let follows_words = title[..kept].split(' ').all(|word| is_plain(word) && !word.ends_with(".py"));
        let is_name = word.starts_with('[') && word.ends_with(']') && follows_words;
        let is_safe = is_node || is_plain(word) && (index == 0 || is_role || is_name);
        if end > COMM_BYTES && !is_safe || end > MOST_BYTES {
            break;
        }
        kept = end;
        if is_name && end > COMM_BYTES {
            break;
        }
    }
    (kept > COMM_BYTES).then(|| title[..kept].into())
}

/// It is no option, assignment, path, address or call.
fn is_plain(word: &str) -> bool {
    !word.trim_start_matches('[').starts_with('-')
        && word.chars().all(|letter| letter.is_alphanumeric() || "_-.:[]".contains(letter))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn of(title: &str) -> Option<String> {
        let bytes = [title.as_bytes(), &[0; COMM_BYTES]].concat();
        public_title(&text_until_nul(&bytes[..COMM_BYTES]), &bytes)
    }

    #[test]
    fn keeps_the_program_its_role_and_its_name() {
        for title in [
            "gunicorn: worker [shop]",
            "gunicorn: master [shop.wsgi:application]",
            "ray::Trainer.train_step",
            "shop worker [emails]",
            "bücherei: größenwächter",
        ] {
            assert_eq!(of(title).as_deref(), Some(title));
        }
        for (title, kept) in [
            ("gunicorn: worker [app:make(key='secret')]", Some("gunicorn: worker")),
            ("gunicorn: worker [shop] [secret]", Some("gunicorn: worker [shop]")),
            ("[celeryd: w1@host:MainProcess] -active- (-b secret)", Some("[celeryd: w1@host:MainProcess]")),
            ("shop: someone@example.com", None),
            ("python3 app.py secret", None),
            ("tool.py --ids [secret]", None),
            ("python3 tool.py [secret]", None),
            ("npm exec tool secret", None),
            ("short", None),
        ] {
            assert_eq!(of(title).as_deref(), kept, "{title}");
        }
        assert_eq!(public_title("another-program", b"gunicorn: worker [shop]"), None);
    }

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn no_argument_comes_out(
            start in r"python3 application\.py|gunicorn: worker( \[shop\])?|a-long-programs-name",
            rest in r"( secret| --secret| -p secret| key=secret| db://u:secret@h| \[-secret\]| \[key=secret\]){0,4}",
        ) {
            let kept = of(&format!("{start}{rest}"));
            prop_assert!(kept.is_none_or(|kept| kept == start));
        }

        #[test]
        fn what_is_kept_begins_any_title(title in r"[ \[\]:@a\PC]{0,200}") {
            prop_assert!(of(&title).is_none_or(|kept| title.starts_with(&kept) && kept.len() <= MOST_BYTES));
        }
    }
}
