//! Metrics, and what keeps other web sites out. The console itself is tested in a browser.

use serde_json::json;

use super::*;

#[test]
fn no_other_web_site_gets_past_the_probes() {
    let broker = Broker::start_with(&["--http-host", "broker.test"]);
    let own = format!("Host: {}", broker.address("http"));
    for route in routes(&broker).iter().filter(|route| !route.ends_with('z')) {
        let code = |headers: &[&str]| http(&broker, route, headers, "{}").0;
        for refused in [
            &["Host: other.test"][..],
            &["Host: localhost.other.test", "Origin: http://localhost.other.test"],
            &["Origin: http://other.test"],
            &["Origin: http://localhost:8080"],
            &["Origin: null"],
        ] {
            assert_eq!(code(refused), 403, "{route} {refused:?}");
        }
        for served in [&*own, "Host: [::1]:80", "Host: broker.test:80", "Origin: http://localhost"]
        {
            assert_ne!(code(&[served]), 403, "{route} {served}");
        }
        if route.starts_with("POST") {
            assert_says(
                Err::<(), _>(http(&broker, route, &["Content-Type: text/plain"], "{}").1),
                "as application/json",
            );
        }
    }
    assert_eq!(http(&broker, "GET /readyz", &["Host: other.test"], "").0, 200);
}

fn metric(broker: &Broker, series: &str) -> Option<f64> {
    let (_, page) = http(broker, "GET /metrics", &[], "");
    page.lines().find_map(|line| line.strip_prefix("stowq_")?.strip_prefix(series)?.parse().ok())
}

#[tokio::test(flavor = "multi_thread")]
async fn metrics_and_status_tell_what_happened() {
    let broker = Broker::start();
    let run = |words: &str| cli(&broker, words).unwrap();
    let pushed_at = Instant::now();
    run("list push jobs a b c d e f");
    for verb in ["ack", "nack --dead", "nack --delay 1h", "extend"] {
        run(&format!("{verb} {}", run("receive jobs").split_once('\t').unwrap().0));
    }
    run("delay schedule later a --in 1h");
    run("stream append orders a b c");
    run("group create orders billing");
    run("publish news a b");
    for (series, value) in [
        ("produced_total ", 10),
        ("delivered_total ", 4),
        ("acked_total ", 1),
        ("nacked_total ", 2),
        ("died_total ", 1),
        ("published_total ", 2),
        ("messages{state=\"ready\"} ", 5),
        ("source_messages{key=\"jobs\",group=\"\",state=\"waiting\"} ", 1),
        ("source_lag{key=\"orders\",group=\"billing\"} ", 3),
    ] {
        assert_eq!(metric(&broker, series), Some(value.into()), "{series}");
    }
    for source in ["key=\"jobs\",group=\"\"", "key=\"orders\",group=\"billing\""] {
        let oldest = metric(&broker, &format!("source_oldest_seconds{{{source}}} ")).unwrap();
        assert!(0.0 < oldest && oldest <= pushed_at.elapsed().as_secs_f64(), "{source}: {oldest}");
    }
    assert!(metric(&broker, "sync_seconds_count ").unwrap() >= 12.0);
    let status = run("status");
    assert!(status.contains("1 scheduled, 5 ready, 1 leased, 1 waiting, 1 dead"), "{status}");
    assert!(status.contains("\njobs\t\t0\t2\t1\t1\t1\t"), "{status}");
}

#[tokio::test(flavor = "multi_thread")]
async fn more_keys_make_no_more_series_and_the_fullest_are_named() {
    let (broker, mut series) = (Broker::start(), Vec::new());
    for keys in [0..200, 200..2_500] {
        let pushes = keys.map(|n| {
            let messages = vec![json!({}); 1 + usize::from(n == 2_222)];
            json!({"push": {"key": format!("k{n}"), "messages": messages}})
        });
        let request = json!({"operations": pushes.collect::<Vec<_>>()});
        call(&broker.client(), None, "BatchService/Transact", &request).await.unwrap();
        series.push(http(&broker, "GET /metrics", &[], "").1.lines().count());
    }
    assert_eq!(series[0], series[1]);
    assert_eq!(metric(&broker, "messages{state=\"ready\"} "), Some(2_501.0));
    let fullest = "source_messages{key=\"k2222\",group=\"\",state=\"ready\"} ";
    assert_eq!(metric(&broker, fullest), Some(2.0));
}
