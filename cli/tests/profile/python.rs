//! Python's frames. `PYTHONS` may list other interpreters than `python3`, with colons between them.

use crate::support::*;

#[test]
#[ignore = "needs Python"]
fn a_site_is_the_line_of_python_outside_packages_with_or_without_the_gil() {
    let line = |mark, function| marked("job.py", mark, function);
    let cell = |line| (format!("cell<b>&.py:{line} <module>"), 1, 1);
    for python in std::env::var("PYTHONS").unwrap_or("python3".into()).split(':') {
        let folder = Folder::new();
        let mut run = folder.run(&["--report", "out.html"], python);
        run.arg("-B").arg(source("job.py")).env("PYTHONPATH", source("site-packages"));
        succeeded(&run.output().unwrap());
        let expected = [
            (line("generator", "layers"), 3, 24),
            (line("thread", "größe"), 1, 4),
            (line("held", "<module>"), 1, 2),
        ];
        let made = (0..8).map(|number| (format!("made{number}.py:1 <module>"), 1, 1));
        let expected = expected.into_iter().chain([1, 2, 3].map(cell)).chain(made);
        assert_eq!(folder.never_freed(), Vec::from_iter(expected), "{python}");
        let page = folder.page();
        assert_has(&page, &line("caller", "&lt;module&gt;"));
        assert!(page.contains("cell&lt;b&gt;") && !page.contains("cell<b>"));
    }
}
