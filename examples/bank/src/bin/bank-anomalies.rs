//! Shows each anomaly with the protection off, and gone with it on. Changes nothing in
//! `DATABASE_URL`.

use bank::anomalies::ANOMALIES;

fn main() -> anyhow::Result<()> {
    let conn = &mut service::pool()?.get()?;
    for anomaly in ANOMALIES {
        let (measure, right) = anomaly.measure;
        let [off, on] = [false, true].map(|protected| anomaly.play(conn, protected));
        println!(
            "{}\n  {}\n  Unprotected, {measure} is {off}. Protected, it is {on}.\n",
            anomaly.title, anomaly.story
        );
        anyhow::ensure!(
            off != right && on == right,
            "{measure} should be {right} only when protected"
        );
    }
    println!("Next: docs/isolation.md, examples/bank/src/lib.rs, and ./dev soak bank");
    Ok(())
}
