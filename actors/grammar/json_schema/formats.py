"""Regular expressions for the values of the `format` keyword."""

_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_MONTH_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"(([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])-({_MONTH_DAY})|({_LEAP_YEAR})-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_DURATION_TIME = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,48}[a-zA-Z0-9])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_HEXTET = _HEX + "{1,4}"
_COMPRESSED_IPV6 = "|".join(
    [
        f":((:{_HEXTET}){{1,7}}|:)",
        *(f"({_HEXTET}:){{{count}}}((:{_HEXTET}){{1,{7 - count}}}|:)" for count in range(1, 7)),
        f"({_HEXTET}:){{7}}:",
    ]
)
_URI_CHAR = rf"([\w.~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_URI_AUTHORITY = r"//([\w.~-]+(:[\w.~-]*)?@)?[\w.~-]*(:\d{1,5})?"
_URI_SUFFIX = rf"(\?({_URI_CHAR}|[/?])*)?(#({_URI_CHAR}|[/?])*)?"
_URI_SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*"
_URI = rf"{_URI_SCHEME}:({_URI_AUTHORITY}(/{_URI_CHAR}*)*|/?({_URI_CHAR}+(/{_URI_CHAR}*)*)?){_URI_SUFFIX}"
_VARIABLE = r"\w+(\.\w+)*(\*|:[1-9]\d{0,2})?"
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_DURATION_TIME})?|{_DURATION_TIME})",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,7}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"({_HEXTET}:){{7}}{_HEXTET}|{_COMPRESSED_IPV6}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _URI,
    "uri-reference": rf"{_URI}|(({_URI_AUTHORITY}|[\w.~-]*)(/{_URI_CHAR}*)*){_URI_SUFFIX}",
    "uri-template": rf"({_URI_CHAR}|[/?#\[\]]|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*",
    "json-pointer": r"(/([^/~]|~[01])*)*",
}
FORMAT_PATTERNS |= {"iri": _URI, "iri-reference": FORMAT_PATTERNS["uri-reference"]}
FORMAT_PATTERNS |= {"idn-email": FORMAT_PATTERNS["email"], "idn-hostname": FORMAT_PATTERNS["hostname"]}
