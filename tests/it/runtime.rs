//! The library API, and the timeout that covers a whole run.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use heddle::base::cancel::CancellationToken;
use heddle::base::error::{Error, ErrorKind};
use heddle::base::event::Event;
use heddle::base::json::single_entry;
use heddle::bundle::source::BundleSource;
use heddle::runtime::{
    OpenOptions, RunContext, RunOptions, RunOutcome, RunRequest, RunStart, RunStore, Runtime,
    RuntimeConfig,
};

use crate::support::model::{MockServer, Reply};
use crate::support::*;

#[test]
fn cancelling_half_of_50_concurrent_runs_lets_the_others_finish() {
    const RUN_COUNT: usize = 50;
    let env = TestEnvironment::new();
    // Each tool records its start, then waits until the file `gate` is removed.
    let (started_path, gate_path) = (env.write_file("started", ""), env.write_file("gate", ""));
    let (started, gate) = (started_path.display(), gate_path.display());
    env.write_tool(
        "step",
        &format!("echo >>{started}; while [ -e {gate} ]; do sleep 0.2; done; cat"),
    );
    env.write_json("flow.json", &build_demo_flow([build_tool_node("step")]));
    env.heddle_command("bundle flow.json --tools-dir tools -o x.heddle").run().assert_success();

    let (source, root_token) =
        (BundleSource::Path(env.path("x.heddle")), CancellationToken::default());
    let runtime = Runtime::new(RuntimeConfig::default()).unwrap();
    let bundle =
        &runtime.open_bundle(&source, OpenOptions::default(), &|_| {}, &root_token).unwrap();
    let tokens: Vec<_> = (0..RUN_COUNT).map(|_| root_token.create_child()).collect();
    let completion_count = &AtomicUsize::new(0);
    let execute_run = &|index: usize| {
        let start = RunStart::Input(single_entry("query", index.to_string().into()));
        let context = RunContext {
            options: &RunOptions::default(),
            services: &bundle.create_services(),
            store: &mut RunStore::None,
            events: &|event| {
                if let Event::FlowComplete(state) = event {
                    assert_eq!(state["query"], index.to_string());
                    completion_count.fetch_add(1, SeqCst);
                }
            },
            input_handler: &|_, _, _| Ok(None),
            cancel: &tokens[index],
        };
        bundle
            .run(RunRequest { run_id: index.to_string(), start, is_last_turn: true }, context)
            .unwrap()
    };
    thread::scope(|scope| {
        let runs = (0..RUN_COUNT).map(|index| (index, scope.spawn(move || execute_run(index))));
        let (cancelled_runs, other_runs): (Vec<_>, Vec<_>) =
            runs.partition(|(index, _)| index % 2 == 0);
        wait_until(|| env.read_file("started").len() == RUN_COUNT, || "every tool to start".into());
        for (index, run) in cancelled_runs {
            tokens[index].cancel(Error::with_kind(ErrorKind::Cancelled, format!("reason {index}")));
            let RunOutcome::Failed { error, .. } = run.join().unwrap() else {
                panic!("run {index} did not fail")
            };
            assert_eq!(error.message(), format!("reason {index}"));
        }
        std::fs::remove_file(&gate_path).unwrap();
        for (index, run) in other_runs {
            let RunOutcome::Completed { output, .. } = run.join().unwrap() else {
                panic!("run {index} did not complete")
            };
            assert_eq!(output["query"], index.to_string());
        }
    });
    assert_eq!(completion_count.load(SeqCst), RUN_COUNT / 2);
}

#[test]
fn the_timeout_interrupts_a_download() {
    let head = "HTTP/1.1 200 OK\r\nContent-Length: 50\r\n\r\nx";
    let server = MockServer::with_replies([Reply::Stall(head.into())]);
    let env = TestEnvironment::new().env("HEDDLE_FETCH_TIMEOUT", "unlimited");
    let command = env.heddle_command("run --timeout 0.2").arg(format!("{}/x.heddle", server.url));
    command.run().assert_fails_with(&["timed out", "--timeout 0.2"]);
}
