//! Reading tables of lifetimes.

use crate::support::*;

/// The third block takes the place of the first, so the peak is 7000.
const TABLE: &str = "id,lower,upper,size\nc,30,90,5000\na,0,30,4000\nb,10,95,2000\n";

#[test]
fn a_table_reads_the_same_in_any_unit_and_under_any_names() {
    let since_1970 =
        |row: &str| row.replacen(',', ",17000000000000000", 2).replace("000,1", "0000,1");
    let rows: Vec<_> = TABLE.lines().skip(1).map(since_1970).collect();
    for table in [
        TABLE.into(),
        format!("id,lower,upper,size\n{}", rows.join("\n")),
        "Size;Begin;Upper\n5000;0,3;0,9\n4000;0;0,3\n2000;0,1;0,95".into(),
        "Run 7\n\nstart\tend\tbytes\n3.5\t9\t5000\n-1\t3.25\t4000\n1e0\t\t2000\n".into(),
    ] {
        let output = replay(&table, &[]);
        assert_eq!((figures(&output), &*stderr(&output)), ([6, 7000], ""), "{table}");
    }
    assert_eq!(explain(TABLE, &["--limit", "6KiB"])["failure"]["place"], "line 2");
}

#[test]
fn an_end_that_may_belong_to_the_lifetime_gets_both_peaks() {
    let output = replay(TABLE.replace("upper", "end"), &[]);
    assert!(figures(&output) == [6, 7000] && stderr(&output).contains("the peak is 10.74 KiB"));
}

#[test]
fn a_block_that_ends_as_it_starts_is_live_for_that_moment() {
    assert_eq!(figures(&replay(format!("{TABLE}d,30,30,100\n"), &[])), [8, 7100]);
}

#[test]
fn what_a_spreadsheet_adds_is_not_taken_for_data() {
    let output = replay(format!("{TABLE}Total,40,215,11000\n"), &[]);
    assert!(figures(&output) == [6, 7000] && stderr(&output).contains("totals was left out"));
    let grouped = "start;end;size\n900;1 100,5;1\n1.000,5;1.000.000;2\n1101;999999;4\n";
    assert_eq!(figures(&replay(grouped, &[])), [6, 6]);
    assert_fails(&replay("start;end;size\n2;3.500;1\n", &[]), 2, "End \"3.500\" is unclear");
}

#[test]
fn bad_rows_are_refused_with_their_line() {
    for (row, message) in [
        ("d,5,4,1", "the block ends before it starts"),
        ("d,NaN,4,1", "Start \"NaN\" is not a number"),
        ("d,1,\"1,024\",1", "End \"1,024\" is unclear"),
        ("d,1,2,-1", "Size \"-1\""),
    ] {
        assert_fails(&replay(format!("{TABLE}{row}\n"), &[]), 2, &format!("line 5: {message}"));
    }
}
