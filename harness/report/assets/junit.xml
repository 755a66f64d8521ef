<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="detcheck" tests="{{n_tests}}" failures="{{n_failures}}" errors="{{n_errors}}" time="{{seconds}}">
  <testsuite name="{{result.scenario}}" tests="{{n_tests}}" failures="{{n_failures}}" errors="{{n_errors}}" skipped="{{n_skipped}}" time="{{seconds}}" timestamp="{{result.started}}">
    <testcase classname="detcheck.{{result.scenario}}" name="verdict" time="{{seconds}}">
{{#has_error}}      <error type="error" message="{{headline}}">{{#errors}}{{text}}
{{/errors}}</error>
{{/has_error}}{{#verdict_fails}}      <failure type="{{result.verdict}}" message="{{headline}}">{{|screen}}</failure>
{{/verdict_fails}}      <system-out>{{|screen}}</system-out>
    </testcase>
{{#has_golden}}    <testcase classname="detcheck.{{result.scenario}}" name="golden" time="0">
{{#golden_fails}}      <failure type="mismatch" message="the baseline does not match {{result.golden.path}}">{{#judgement}}{{text}}
{{/judgement}}</failure>
{{/golden_fails}}{{#golden_skips}}      <skipped message="the golden is {{result.golden.status}}"/>
{{/golden_skips}}    </testcase>
{{/has_golden}}  </testsuite>
</testsuites>
